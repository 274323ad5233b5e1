"""The `qregistry` command. Each module of `commands` holds the function of the same name."""

import logging
import os
import pkgutil
import sys
import warnings
from typing import Any

import typer

from qregistry.base.errors import QuantizationError, QuantizationWarning
from qregistry.base.performance import PerformanceWarning

from . import commands
from .output import note

app = typer.Typer(
    help="One name or one config.json in, a fast and correct quantized model out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in pkgutil.iter_modules(commands.__path__):
    app.command()(pkgutil.resolve_name(f"{commands.__name__}.{_module.name}:{_module.name}"))


def _show_warning(message: Any, category: type, *_: Any, **__: Any) -> None:
    if issubclass(category, QuantizationWarning | PerformanceWarning):
        note(f"warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    logging.disable(logging.WARNING)  # model libraries would talk over the results
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("default", QuantizationWarning)
        warnings.simplefilter("default", PerformanceWarning)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="qregistry")
        except (QuantizationError, OSError) as error:
            note(f"error: {error}")
            sys.exit(2)
        finally:
            logging.disable(logging.NOTSET)
