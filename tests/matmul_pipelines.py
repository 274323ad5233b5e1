"""Running one variant of the GPU matmul on numpy arrays."""

import pytest

from matmul_cases import tolerance
from qregistry.kernels.dispatch import distance
from qregistry.kernels.matmul.cuda import check
from qregistry.kernels.matmul.cuda.pipeline import Pipeline
from qregistry.kernels.matmul.cuda.variant import SizeClass


def built(variant, spec, rows, processors=4):
    size = SizeClass.of(spec.layout, 1 << (rows - 1).bit_length(), processors)
    if not variant.takes(spec, size):
        pytest.skip(f"{variant.name} is for other GPUs")
    return Pipeline(spec, variant, size)


def assert_right(pipeline, spec, *arguments):
    found = check.run(pipeline, *arguments)
    assert distance(found, check.reference(spec, *arguments)) < tolerance(spec)
    return found
