"""The `qregistry` command."""

import atexit
import gc
import logging
import os
import sys
import warnings

import typer

from qregistry.base.arrays import reuse_heap
from qregistry.base.errors import QuantizationError, QuantizationWarning
from qregistry.base.performance import PerformanceWarning

from .commands.bench import bench
from .commands.build import build
from .commands.chat import chat
from .commands.convert import convert
from .commands.eval import eval
from .commands.explain import explain
from .commands.export import export
from .commands.generate import generate
from .commands.methods import methods
from .commands.quantize import quantize
from .commands.selftest import selftest
from .commands.verify import verify
from .output import note

app = typer.Typer(
    help="One name or one config.json in, a fast and correct quantized model out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    methods,
    explain,
    generate,
    chat,
    quantize,
    convert,
    eval,
    bench,
    selftest,
    export,
    build,
    verify,
):
    app.command()(_command)


def _show_warning(message: object, category: type, *_: object, **__: object) -> None:
    if issubclass(category, QuantizationWarning | PerformanceWarning):
        note(f"warning: {message}")


def _skip_last_collection() -> None:
    """It takes 0.3 s after numba. Frameworks' extension modules would report the rest as leaks."""
    if sys.modules.keys().isdisjoint(("torch", "paddle", "triton", "onnx")):
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is our own
        reuse_heap()
        gc.set_threshold(100_000)  # or else imports would spend long in collections
        atexit.register(_skip_last_collection)
    logging.disable(logging.WARNING)  # model libraries would talk over the results
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("default", QuantizationWarning)
        warnings.simplefilter("default", PerformanceWarning)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="qregistry")
        except (QuantizationError, OSError, UnicodeError) as error:
            note(f"error: {error}")
            sys.exit(2)
        finally:
            logging.disable(logging.NOTSET)
