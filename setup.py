"""Maps backends/* and configs/ into the distribution; everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

BACKENDS = find_packages("backends")
CONFIGS = [f"qregistry.configs.{name}" for name in find_namespace_packages("configs", ["__*"])]

setup(
    packages=[*find_packages(include=["qregistry*"]), *BACKENDS, "qregistry.configs", *CONFIGS],
    package_dir={
        "qregistry": "qregistry",
        "qregistry.configs": "configs",
        **{name: f"backends/{name}" for name in BACKENDS if "." not in name},
    },
    package_data={"": ["py.typed", "*.yaml"]},
)
