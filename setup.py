"""Maps the top-level folders into the one package `fusedformer`. Metadata is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = {
    "fusedformer": "transformer",
    "fusedformer.kernels": "kernels",
    "fusedformer.benchmarks": "benchmarks",
}
SUBPACKAGES = [f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)]

setup(package_dir=FOLDERS, packages=[*FOLDERS, *SUBPACKAGES])
