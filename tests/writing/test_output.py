"""Shards, interruptions, existing files and ranks."""

import errno
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors

import qregistry as qr
from support import DATA, write_checkpoint
from written import assert_same_weights, files_of, tensors_of, weights_of

SMALL = ("--shard-size", "50kB")


@pytest.fixture
def disk(monkeypatch):
    """Counts the shards that reach it, and fails with `error` once it holds `room` of them."""

    class Disk:
        written, room, error = 0, None, OSError(errno.ENOSPC, "No space left on device")

    def fsync(_):
        if Disk.written == Disk.room:
            raise Disk.error
        Disk.written += 1

    monkeypatch.setattr(os, "fsync", fsync)
    return Disk


def test_shards(llama, run, tmp_path):
    source = llama()
    run("quantize", source, "-q", "wint4", "-o", tmp_path / "out", *SMALL)
    shards = sorted((tmp_path / "out").glob("model-*-of-*.safetensors"))
    assert len(shards) > 3
    names = [name for shard in shards for name, _ in safetensors.deserialize(shard.read_bytes())]
    assert sorted(names) == sorted(tensors_of(tmp_path / "out"))
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source, "wint4"))


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_stopped_run_resumes(interrupt, llama, run, cli, disk, tmp_path):
    source = llama()
    command = ("quantize", source, "-q", "wint4", *SMALL, "-o")
    run(*command, tmp_path / "whole")
    count, disk.written, disk.room = disk.written, 0, 2
    if interrupt:
        disk.error = KeyboardInterrupt()
    code, _, err = cli(*command, tmp_path / "out")
    assert code == 130 if interrupt else code == 2 and "No space left" in err
    assert not (tmp_path / "out").exists()
    with pytest.raises(qr.QuantizationError, match="no config.json and no weights"):
        qr.resolve(None, tmp_path / "out.partial")
    disk.room = None
    run(*command, tmp_path / "out")
    assert disk.written == count
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")
    assert {path.name for path in tmp_path.iterdir()} == {"float", "whole", "out"}


def test_a_failure_that_only_an_early_sync_reports(llama, cli, monkeypatch, tmp_path):
    source, errors = llama(), [OSError(errno.EIO, "Input/output error")]

    def fsync(_):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr("qregistry.writing.output.SYNC_BYTES", 10_000)
    code, _, err = cli("quantize", source, "-q", "wint4", "-o", tmp_path / "out")
    assert code == 2 and "Input/output error" in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", ["weights", "options"])
def test_shards_of_another_job_are_not_reused(change, llama, run, cli, disk, tmp_path):
    source, disk.room, spec = llama(), 3, {"quantization": "wint4"}
    assert cli("quantize", source, "-q", "wint4", *SMALL, "-o", tmp_path / "out")[0] == 2
    disk.room = None
    if change == "weights":
        llama(seed=1)
    else:
        spec["algorithm"] = "rtn"
    run("quantize", source, "-q", spec, *SMALL, "-o", tmp_path / "out")
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source, spec))


def test_a_failed_save_leaves_nothing(framework, disk, tmp_path):
    disk.room = 0
    model = qr.quantize(framework.tree({"fc": framework.linear(np.ones((16, 64)))}), "wint8")
    with pytest.raises(qr.QuantizationError, match="No space left"):
        qr.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_existing_files(llama, run, cli, disk, tmp_path):
    source, out = llama(), tmp_path / "out"
    out.mkdir()
    run("quantize", source, "-q", "nvfp4", *SMALL, "-o", out)
    (out / "notes.md").write_text("mine")
    before, again = files_of(out), ("quantize", source, "-q", "wint8", "-o")
    assert "--overwrite" in cli(*again, out)[2]
    assert "is a file" in cli(*again, out / "notes.md", "--overwrite")[2]
    assert "is the source" in cli(*again, source, "--overwrite")[2]
    disk.room = disk.written
    assert cli(*again, out, "--overwrite")[0] == 2
    assert files_of(out) == before
    disk.room = None
    run(*again, out, "--overwrite")
    run(*again, tmp_path / "fresh")
    assert files_of(out) == files_of(tmp_path / "fresh") | {"notes.md": b"mine"}


def test_a_folder_of_the_users_is_not_taken_for_staging(llama, cli, tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial" / "notes.md").write_text("mine")
    assert "is in the way" in cli("quantize", llama(), "-q", "wint8", "-o", tmp_path / "out")[2]
    assert files_of(tmp_path / "out.partial") == {"notes.md": b"mine"}


def test_memory_does_not_grow_with_the_model(run, rng, tmp_path):
    weight, peaks = rng.normal(size=(256, 1024)).astype(np.float32), []
    for count in (2, 4, 40):  # the first run imports
        tensors = {f"layers.{i}.fc.weight": weight for i in range(count)}
        source = write_checkpoint(tmp_path / f"in{count}", {}, tensors)
        tracemalloc.start()
        run("quantize", source, "-q", "wint8", "-o", tmp_path / f"out{count}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + weight.nbytes


def launch(ranks, *arguments):
    """One process per rank, as torchrun starts them. Returns each one's exit code and stderr."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "qregistry", *map(str, arguments)],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": str(ranks)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        return [(p.communicate(timeout=120)[1], p.returncode) for p in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(("ranks", "command"), [(2, "quantize"), (4, "quantize"), (4, "convert")])
def test_ranks_give_the_bytes_of_one_process(ranks, command, llama, run, tmp_path):
    if command == "quantize":
        arguments = (command, llama(), "-q", "nvfp4", *SMALL, "-o")
    else:  # two shards, so two ranks have nothing to do
        source = DATA / "checkpoints" / "awq-gemm"
        arguments = (command, source, "--format", "gptq", "--shard-size", "100kB", "-o")
    run(*arguments, tmp_path / "one")
    results = launch(ranks, *arguments, tmp_path / "many")
    assert [code for _, code in results] == [0] * ranks, results
    assert sum("written" in err for err, _ in results) == (ranks if command == "quantize" else 2)
    assert files_of(tmp_path / "many") == files_of(tmp_path / "one")
    assert not list(tmp_path.glob("many.*"))


@pytest.mark.slow
def test_a_failing_rank_stops_the_others(tmp_path):
    tensors = {
        f"layers.{i}.fc.weight": np.full((64, 1024), v, np.float32)
        for i, v in enumerate([1, np.nan])
    }
    source = write_checkpoint(tmp_path / "in", {}, tensors)
    (first, second) = launch(2, "quantize", source, "-q", "wint8", *SMALL, "-o", tmp_path / "out")
    assert "another rank failed" in first[0]
    assert "layers.1.fc: its weight holds NaN" in second[0]
    assert (first[1], second[1]) == (2, 2)
    assert not (tmp_path / "out").exists()
