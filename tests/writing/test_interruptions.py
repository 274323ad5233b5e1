"""Wherever a replacement fails or is killed, the folder holds the old model or the new one."""

import builtins
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count

import pytest

import qregistry as qr
from qregistry.api import conversion
from qregistry.checkpoint import staging
from qregistry.writing.destination import Destination
from qregistry.writing.output import write
from written import tree_of

CHANGES = ("rename", "replace", "unlink", "rmdir", "mkdir", "link", "fsync")


@contextmanager
def before_each_step(action):
    """Calls `action` with the number of each change to the file system, just before it is made."""
    numbers, acting = count(), []

    def watched(function, is_change):
        def step(*arguments, **options):
            if not acting and is_change(*arguments, **options):
                acting.append(True)
                try:
                    action(next(numbers))
                finally:
                    acting.clear()
            return function(*arguments, **options)

        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)  # still a step, but a quick one
        for name in CHANGES:
            patch.setattr(os, name, watched(getattr(os, name), lambda *_, **__: True))
        for module in (io, builtins):
            opener = watched(module.open, lambda _, mode="r", *rest, **__: "w" in mode)
            patch.setattr(module, "open", opener)
        yield


def killed_at_each_step(work, folder, keep, when=lambda: True):
    """Copies of the folder as a kill would leave it: no handler has run, and no lock is held."""
    copies = []

    def copy(step):
        if when():
            copies.append(shutil.copytree(folder, keep / str(step), symlinks=True))

    with before_each_step(copy):
        work()
    return copies


def assert_old_or_new(folder, old, new, entry="config.json"):
    """Other programs find one whole model or nothing to start from; qregistry always finds one."""
    seen = tree_of(folder)
    assert seen in (old, new) or entry not in seen
    qr.resolve(None, folder)
    assert tree_of(folder) in (old, new)
    return tree_of(folder) == new


@pytest.fixture
def replacement(llama, tmp_path):
    """Two models of one shape, whose shards have the same names, and the user's own file."""
    first, second = llama("first", num_hidden_layers=1), llama("second", 1, num_hidden_layers=1)
    (first / "chat_template.jinja").write_text("the first model's")
    (first / "1_Pooling").mkdir()
    (first / "1_Pooling" / "config.json").write_text("{}")
    trees = []
    for source in (first, second):
        out = tmp_path / f"{source.name}-out"
        to = Destination.at(out, shard_size="150kB")
        draft = conversion.quantized(source, to, None, "wint8", "cpu")
        write(draft, to)
        (out / "notes.txt").write_text("mine")
        trees.append(tree_of(out))

    def replace(folder):
        write(draft, Destination.at(folder, True, "150kB"))

    return tmp_path / "first-out", replace, *trees


def test_a_kill_at_any_step(replacement, tmp_path):
    out, replace, old, new = replacement
    copies = killed_at_each_step(lambda: replace(out), out, tmp_path / "killed")
    torn = [copy for copy in copies if not (copy / "config.json").exists()]
    worst = shutil.copytree(torn[-1], tmp_path / "worst")
    unread = shutil.copytree(torn[-1], tmp_path / "unread")
    outcomes = [assert_old_or_new(copy, old, new) for copy in copies]
    assert outcomes == sorted(outcomes)  # there is one commit point
    assert set(outcomes) == {False, True}
    for copy in killed_at_each_step(lambda: qr.resolve(None, worst), worst, tmp_path / "again"):
        assert not assert_old_or_new(copy, old, new)
    replace(unread)
    assert tree_of(unread) == new
    assert not (unread / staging.STAGING).exists()


@pytest.mark.parametrize(
    ("error", "lasts"), [(OSError(errno.ENOSPC, "No space"), True), (KeyboardInterrupt(), False)]
)
def test_a_failure_at_any_step(error, lasts, replacement, tmp_path):
    original, replace, old, new = replacement
    for first in count():
        out, failures = shutil.copytree(original, tmp_path / "failed" / str(first)), []

        def fail(step, first=first, failures=failures):
            if step == first or (lasts and step > first):
                failures.append(step)
                raise error

        finished = False
        with suppress(qr.QuantizationError, KeyboardInterrupt), before_each_step(fail):
            replace(out)
            finished = True
        if not lasts:  # it has cleaned up by itself, for other programs too
            assert tree_of(out) in (old, new)
        assert assert_old_or_new(out, old, new) or not finished
        if not failures:
            break
    assert first > 30


def test_a_new_folder_is_whole_or_absent(replacement, tmp_path):
    _, replace, _, new = replacement
    del new["notes.txt"]
    home = tmp_path / "home"
    home.mkdir()
    for copy in killed_at_each_step(lambda: replace(home / "out"), home, tmp_path / "killed"):
        assert not (copy / "out").exists() or tree_of(copy / "out") == new
        replace(copy / "out")
        assert tree_of(copy / "out") == new
        assert not (copy / "out" / staging.STAGING).exists()


def test_a_pipeline_killed_at_any_step(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def pipeline(steps):
        sizes = {"attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
        model = diffusers.DiTTransformer2DModel(2, num_embeds_ada_norm=10, **sizes)
        vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
        whole = diffusers.DiTPipeline(model, vae, diffusers.DDIMScheduler(steps))
        return qr.quantize(whole, "wint8")

    out, second = tmp_path / "out", pipeline(20)
    qr.save(pipeline(10), out)
    qr.save(second, tmp_path / "fresh")
    old, new = tree_of(out), tree_of(tmp_path / "fresh")
    save = partial(qr.save, second, out, overwrite=True)
    is_publishing = (out / staging.STAGING / "journal.json").exists
    copies = killed_at_each_step(save, out, tmp_path / "killed", is_publishing)
    assert any(not (copy / "model_index.json").exists() for copy in copies)
    assert tree_of(out) == new
    for copy in copies:
        if not (copy / "model_index.json").exists():
            assert qr.resolve(None, copy / "transformer").is_quantized
        assert tree_of(copy) in (old, new)


def test_the_folder_itself_stays_and_no_rename_leaves_it(replacement, monkeypatch):
    """As a mount point and a working directory need."""
    out, replace, _, new = replacement
    rename, inode = os.rename, out.stat().st_ino

    def within_the_mount(source, target):
        assert out in source.parents
        assert out in target.parents
        rename(source, target)

    def no_links(*_):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(os, "rename", within_the_mount)
    monkeypatch.setattr(os, "link", no_links)
    monkeypatch.chdir(out)
    replace(".")
    assert (tree_of(out), os.stat(".").st_ino) == (new, inode)


def test_what_is_written_after_a_kill_is_not_undone(replacement, tmp_path):
    out, replace, *_ = replacement
    copies = killed_at_each_step(lambda: replace(out), out, tmp_path / "killed")
    torn = next(copy for copy in reversed(copies) if not (copy / "config.json").exists())
    (torn / "config.json").write_text("{}")
    before = tree_of(torn)
    with pytest.raises(qr.QuantizationError, match="written to after a save was cut short"):
        qr.resolve(None, torn)
    assert tree_of(torn) == before


@pytest.mark.parametrize("name", ["../outside.txt", "link/outside.txt"])
def test_a_journal_moves_nothing_outside_its_folder(name, llama, tmp_path):
    folder = llama()
    (tmp_path / "outside.txt").write_text("mine")
    (folder / "link").symlink_to(tmp_path)
    (folder / staging.STAGING / "new").mkdir(parents=True)
    (folder / staging.STAGING / "new" / "last").touch()
    journal = {"leaving": [], "arriving": [name, "last"]}
    (folder / staging.STAGING / "journal.json").write_text(json.dumps(journal))
    with pytest.raises(qr.QuantizationError, match="is damaged|is in the way"):
        qr.resolve(None, folder)
    assert (tmp_path / "outside.txt").read_text() == "mine"


def test_a_second_writer_is_told_and_a_killed_one_blocks_nobody(llama, cli, run, tmp_path):
    command = ("quantize", llama(), "-q", "wint8", "-o", tmp_path / "out")
    with subprocess.Popen(
        [sys.executable, "-m", "qregistry", *map(str, command)],
        env=os.environ | {"RANK": "0", "WORLD_SIZE": "2"},
        stderr=subprocess.PIPE,
        text=True,
    ) as first:
        try:
            assert any("waiting for rank 1 of WORLD_SIZE=2" in line for line in first.stderr)
            before = sorted((tmp_path / "out.partial").rglob("*"))
            assert "another process is writing" in cli(*command)[2]
            assert sorted((tmp_path / "out.partial").rglob("*")) == before
        finally:
            first.send_signal(signal.SIGKILL)
    run(*command)
    assert {path.name for path in tmp_path.iterdir()} == {"float", "out"}


def test_a_folder_that_appears_during_the_work(tmp_path):
    with staging.staged(tmp_path / "out") as folder:
        (folder / "graph.onnx").write_text("graph")
        (tmp_path / "out").mkdir()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "graph.onnx"]
