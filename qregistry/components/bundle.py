"""A folder of graphs or engines, and its metadata. Opening one checks every file."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from qregistry.base.arrays import Module, numpy_dtype
from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError, abbreviate, error_context, unknown_choice
from qregistry.base.options import Options
from qregistry.config.precisions import resolve_dtype

from . import artifacts
from .artifacts import FOLDERS, METADATA, Kind, OptimizationArtifacts
from .exporters import get_exporter

Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]  # fit for a path or an argument
Arrays = Mapping[str, np.ndarray]
Dtype = Literal["float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"]


class Port(Options):
    """A graph's input or output. `shape` is the example's; the `dynamic` axes may differ."""

    dtype: Dtype
    shape: list[int]
    dynamic: list[int] = []

    def fits(self, shape: tuple[int, ...]) -> bool:
        pairs = enumerate(zip(shape, self.shape, strict=False))
        return len(shape) == len(self.shape) and all(
            a == b or axis in self.dynamic for axis, (a, b) in pairs
        )


class Graph(Options):
    """One submodule. `call` and `result` say how its tensors nest in Python."""

    component: Name
    module: str
    inputs: dict[Name, Port]
    outputs: dict[Name, Port]
    call: Any
    result: Any
    examples: int = Field(ge=1)  # in the reference file


class _Metadata(Options):
    quantization: str
    target: Literal["portable", "tensorrt"]
    graphs: dict[Name, Graph] = Field(min_length=1)
    files: dict[str, str]
    repeatability: dict[str, float] = {}
    calibration: dict[str, Any] | None = None


class Bundle:
    """The graphs or the engines of one export. A TensorRT export is run through its engines."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.folder = folder
        self.kind = kind
        path = folder / METADATA
        self._runners: dict[str, Callable[[Arrays], Arrays]] = {}
        if not path.exists():
            command = "build" if kind == "engine" else "export"
            raise QuantizationError(f"{path} is missing; run qregistry {command}")
        self.metadata = read_document(path)
        with error_context(path):
            _check_version(self.metadata, "schema_version", artifacts.SCHEMA_VERSION)
            self.optimized = OptimizationArtifacts.from_metadata(folder, self.metadata, kind)
            if self.optimized:
                version = artifacts.ACTION_HEAD_FORMAT_VERSION
                _check_version(self.metadata, "action_head_format_version", version)
            parsed = _Metadata.parse(self.metadata)
            self.target = parsed.target
            self.graphs = parsed.graphs
            self._hashes = parsed.files
            self.repeatability = parsed.repeatability
            for graph in self.graphs:
                resolve_dtype(self.tag(graph))
            if self.optimized and artifacts.CROSS_KV not in self.graphs:
                raise QuantizationError(f"it lacks the graph {self.optimized.cross_kv.name}")

    @classmethod
    def open(cls, path: str | PathLike, kind: Kind | None = None) -> Self:
        """`path` is what export was given, or its `onnx` or `engines` folder."""
        root = Path(path).expanduser()
        named = next((k for k, name in FOLDERS.items() if root.name == name), None)
        if named and (root / METADATA).exists():
            root = root.parent
            kind = kind or named
        source = root / FOLDERS["onnx"] / METADATA
        if kind is None:
            only_engines = not source.exists() and (root / FOLDERS["engine"]).exists()
            built = only_engines or cls(source.parent, "onnx").target == "tensorrt"
            kind = "engine" if built else "onnx"
        self = cls(root / FOLDERS[kind], kind)
        if kind == "engine" and source.exists() and self.metadata.get("source") != sha256(source):
            raise QuantizationError(
                f"{self.folder} is stale: it was built from another {source}; build it again"
            )
        if faults := list(self._faults()):
            raise QuantizationError(
                f"{self.folder}: {abbreviate(faults, 20)}; make the bundle again"
            )
        return self

    def tag(self, graph: str) -> str:
        return self.metadata.get(f"{self.graphs[graph].component}_precision", "?")

    def file(self, graph: str, kind: Kind | None = None) -> str:
        component = self.graphs[graph].component
        return artifacts.artifact_name(graph, component, self.tag(graph), kind or self.kind)

    def side_files(self) -> list[str]:
        """What both folders hold."""
        return [artifacts.REFERENCE, *([artifacts.CONSTANTS] if self.optimized else [])]

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        """A graph's outputs. Inputs are cast to its types."""
        if graph not in self.graphs:
            raise unknown_choice("graph", graph, self.graphs)
        ports = self.graphs[graph].inputs
        path = self.folder / self.file(graph)
        with error_context(path):
            if inputs.keys() != ports.keys():
                raise QuantizationError(f"it takes {', '.join(ports)}, not {', '.join(inputs)}")
            for name, port in ports.items():
                if not port.fits(shape := np.shape(inputs[name])):
                    wanted = ["any" if a in port.dynamic else n for a, n in enumerate(port.shape)]
                    raise QuantizationError(
                        f"it was exported for {name} of shape {wanted}, not {list(shape)}"
                    )
            if graph not in self._runners:
                self._runners[graph] = self._runner(path, self.graphs[graph])
            cast = {
                n: np.require(inputs[n], numpy_dtype(port.dtype), "C") for n, port in ports.items()
            }
            return self._runners[graph](cast)

    def attach(self, model: Module) -> Module:
        """Make a torch model call this bundle in place of the submodules that were exported."""
        return get_exporter().attach(model, self)

    def _runner(self, path: Path, graph: Graph) -> Callable[[Arrays], Arrays]:
        if self.kind == "engine":
            return get_exporter().open_engine(path, graph)
        if self.target == "tensorrt":
            raise QuantizationError("only TensorRT runs it; use the engines of qregistry build")
        from .session import Session  # it needs onnxruntime

        return Session(path, graph)

    def _faults(self) -> Iterator[str]:
        names = [self.file(graph) for graph in self.graphs]
        if self.kind == "onnx":
            names += [artifacts.weights_name(name) for name in names]
        for name in (*names, *self.side_files()):
            if not (self.folder / name).is_file():
                yield f"{name} is missing"
            elif self._hashes.get(name) != sha256(self.folder / name):
                yield f"{name} is stale (its hash is not the one in {METADATA})"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def seal(folder: Path, metadata: Mapping[str, Any]) -> None:
    """Write the metadata last, with the hash of every file, so that it vouches for them."""
    files = {path.name: sha256(path) for path in sorted(folder.iterdir())}
    (folder / METADATA).write_text(json.dumps({**metadata, "files": files}, indent=2) + "\n")


def _check_version(metadata: Mapping[str, Any], key: str, version: int) -> None:
    if type(found := metadata.get(key)) is not int or found != version:
        raise QuantizationError(
            f"{key} is {found!r:.60}, and this qregistry reads {version}; export it again"
        )
