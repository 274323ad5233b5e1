"""Made-up pictures and sounds, for measuring a model when there are no real ones."""

from pathlib import Path
from typing import Any

import numpy as np

from qregistry.base.documents import read_document, utf8_folder
from qregistry.base.errors import QuantizationError, require
from qregistry.calibration.harness import Harness

SECONDS = 4
USUAL_SIDE = 224


def picture(harness: Harness, folder: Path, rng: np.random.Generator) -> np.ndarray:
    """[1, channels, height, width]: normalized noise with the spectrum of a photograph."""
    config = harness.model.config
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    height, width = _picture_size(folder, getattr(config, "image_size", USUAL_SIDE))
    noise = rng.normal(size=(1, getattr(config, "num_channels", 3), height, width))
    noise += 2 * rng.normal(size=(height, width))  # colours vary less than brightness
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    pixels = np.fft.irfft2(np.fft.rfft2(noise) / frequency, (height, width))
    return (pixels / pixels.std()).astype(np.float32)


def _picture_size(folder: Path, configured: Any) -> tuple[int, int]:
    """What the model's image processor makes; that itself would need an imaging library."""
    path = folder / "preprocessor_config.json"
    settings = read_document(path) if path.exists() else {}
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if "height" in size else None
    height, width = np.broadcast_to(size or configured, 2).tolist()
    return height, width


def feature_extractor(folder: Path) -> Any:
    try:
        extractors = require("transformers", "torch").AutoFeatureExtractor
        return extractors.from_pretrained(utf8_folder(folder), trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise QuantizationError(
            f"the feature extractor of {folder} does not load, so give --inputs: {error}"
        ) from error


def sound(extractor: Any, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A model's inputs for a voice-like sound: overtones of a gliding pitch, in syllables."""
    rate = extractor.sampling_rate
    time = np.arange(SECONDS * rate) / rate
    syllables = np.linspace(0, SECONDS, 5 * SECONDS)

    def gliding(low: float, high: float) -> np.ndarray:
        return np.interp(time, syllables, rng.uniform(low, high, len(syllables)))

    phase = 2 * np.pi * gliding(100, 220).cumsum() / rate
    voice = sum(gliding(0, 1) ** 2 * np.sin(n * phase) / n for n in range(1, 17))
    wave = 0.2 * gliding(-0.5, 1).clip(0) * voice + rng.normal(0, 0.002, len(time))
    return dict(extractor(wave.astype(np.float32), sampling_rate=rate, return_tensors="np"))
