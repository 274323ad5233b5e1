"""Running the fused step by itself, in either model library."""

import numpy as np

from qregistry.decoding import check
from qregistry.decoding.describe import describe
from qregistry.kernels.decoding.cache import StepCache
from qregistry.kernels.decoding.step import Step


def stepped(model, library, text, ends, mode=check.FUSED):
    """The logits after each of these lengths of a text, which the step reads in those pieces."""
    description, backend = describe(model, library, 0), library.projections.backend
    decoder, like = description.decoder, description.decoder.norm.weight
    captures = check.captures_of(description, (mode,))
    step, found = Step(decoder, StepCache(decoder, backend), ends[-1], captures), []
    with backend.inference(like):
        for piece in np.split(np.array([text]), ends, axis=1)[:-1]:
            step.run(description.embedding(backend.tensor(piece, like)))
            found.append(backend.to_floats(step.logits))
    return np.concatenate(found)


def words(count):
    return [3 + i * 37 % 150 for i in range(count)]
