"""Loading a float checkpoint with calibration, by a method or to a size."""

from collections.abc import Callable
from functools import partial

from qregistry.backend import Backend
from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError
from qregistry.calibration import Calibration, calibrate
from qregistry.calibration.loader import RevertingLoader
from qregistry.checkpoint import Checkpoint
from qregistry.config.components import expand_policy
from qregistry.config.flags import Flag, read_flag
from qregistry.config.resolution import resolve
from qregistry.loading import Loader, Plan
from qregistry.sizing.target import SizeTarget

from .finishing import finish_loading
from .quantizing import require_float
from .sizing import calibration_for, fit_checkpoint, record


def load_calibrated(
    checkpoint: Checkpoint,
    backend: Backend,
    build: Callable[[Loader], Module],
    wanted: Flag | SizeTarget | None,
    calibration: object,
    activations: str,
    kv_cache: str | None,
) -> Module:
    """`build` makes the checkpoint's model through a loader."""
    require_float(checkpoint)
    if isinstance(wanted, SizeTarget):
        if kv_cache not in ("auto", None):
            raise QuantizationError(
                "a size target counts no KV scales; save the model, and load that with kv_cache"
            )
        options = calibration_for(calibration)
        allocation = fit_checkpoint(checkpoint, backend, build, wanted, options)
        rules = read_flag(allocation.rules())
        model = load_calibrated(checkpoint, backend, build, rules, options, activations, kv_cache)
        record(model, allocation)
        return model
    options = Calibration.of(calibration)
    flag = expand_policy(
        wanted, checkpoint.config, lambda: checkpoint.tensors, not options.is_quick
    )
    config = resolve(flag, checkpoint)
    if config is None and kv_cache in ("auto", None):
        raise QuantizationError("calibration needs a method, such as wint4, or a size target")
    loader = RevertingLoader(Plan(checkpoint, config), backend, activations)
    model = loader.load(build)
    convert = partial(
        calibrate, config=config, calibration=options, activations=activations, loader=loader
    )
    finish_loading(model, loader, kv_cache, convert)
    return model
