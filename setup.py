"""Maps backends/* and configs/ into the distribution; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

BACKENDS = find_packages("backends")

setup(
    packages=[*find_packages(include=["qregistry*"]), *BACKENDS, "qregistry.configs"],
    package_dir={
        "qregistry": "qregistry",
        "qregistry.configs": "configs",
        **{name: f"backends/{name}" for name in BACKENDS if "." not in name},
    },
    package_data={"": ["py.typed"], "qregistry.configs": ["*.yaml", "*/*.yaml"]},
)
