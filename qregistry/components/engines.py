"""Building TensorRT engines from a bundle, with trtexec."""

import shutil
import subprocess
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from qregistry.base.errors import QuantizationError
from qregistry.checkpoint.staging import staged
from qregistry.config.precisions import resolve_dtype

from .artifacts import FOLDERS, METADATA
from .bundle import Bundle, seal, sha256

WORKSPACE_MB = 8192
# A dynamic axis's extents, from the example's.
_PROFILE: dict[str, Callable[[int], int]] = {
    "min": lambda n: 1,
    "opt": lambda n: n,
    "max": lambda n: max(2 * n, n + 64),
}


def open_for_build(path: str | PathLike) -> Bundle:
    bundle = Bundle.open(path, "onnx")
    if bundle.target != "tensorrt":
        raise QuantizationError(f"{bundle.folder} is portable; export with --target tensorrt")
    for name, graph in bundle.graphs.items():
        boundary = resolve_dtype(bundle.tag(name))
        if boundary not in [p.dtype for p in (*graph.inputs.values(), *graph.outputs.values())]:
            raise QuantizationError(f"{bundle.file(name)} has no {boundary} input or output")
    return bundle


def engine_folder(bundle: Bundle) -> Path:
    return bundle.folder.parent / FOLDERS["engine"]


def command(
    bundle: Bundle, graph: str, folder: Path, trtexec: str, workspace: int = WORKSPACE_MB
) -> list[str]:
    """The graph states every type, so there is no precision flag."""
    arguments = [
        trtexec,
        f"--onnx={bundle.folder / bundle.file(graph)}",
        f"--saveEngine={folder / bundle.file(graph, 'engine')}",
        "--stronglyTyped",
        f"--memPoolSize=workspace:{workspace}",
        "--skipInference",
    ]
    dynamic = {name: port for name, port in bundle.graphs[graph].inputs.items() if port.dynamic}
    if not dynamic:
        return arguments
    for bound, extent in _PROFILE.items():
        shapes = []
        for name, port in dynamic.items():
            sizes = (extent(n) if axis in port.dynamic else n for axis, n in enumerate(port.shape))
            shapes.append(f"{name}:{'x'.join(map(str, sizes))}")
        arguments.append(f"--{bound}Shapes={','.join(shapes)}")
    return arguments


def build(
    bundle: Bundle,
    trtexec: str = "trtexec",
    workspace: int = WORKSPACE_MB,
    progress: Callable[[str], None] = lambda name: None,
) -> Bundle:
    """Write the folder `engines`, if every graph builds. One error lists all that did not."""
    if not shutil.which(trtexec):
        raise QuantizationError(
            f"{trtexec} was not found; it comes with TensorRT. Give its path with --trtexec"
        )
    with staged(engine_folder(bundle)) as folder:
        failures = []
        for graph in bundle.graphs:
            progress(name := bundle.file(graph, "engine"))
            done = subprocess.run(
                command(bundle, graph, folder, trtexec, workspace),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            if done.returncode or not (folder / name).is_file():
                lines = done.stdout.splitlines()
                said = [line for line in lines if "[E]" in line][:3] or lines[-3:]
                failures.append("\n  ".join([f"{name} (exit status {done.returncode})", *said]))
        if failures:
            raise QuantizationError("\n".join(["trtexec did not build:", *failures]))
        for name in bundle.side_files():
            shutil.copyfile(bundle.folder / name, folder / name)
        seal(folder, bundle.metadata | {"source": sha256(bundle.folder / METADATA)})
    return Bundle(engine_folder(bundle), "engine")
