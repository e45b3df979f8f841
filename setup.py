"""Maps the top-level folders into the one package `fusedformer`. Metadata is in pyproject.toml.

`kernels/` has no `__init__.py`. With one, Python started in the checkout would import it in place of the `kernels`
package that `transformers` depends on. Only a strict editable install, which is a tree of links, can map such a folder.
"""

from setuptools import find_packages, setup

FOLDERS = {
    "fusedformer": "transformer",
    "fusedformer.kernels": "kernels",
    "fusedformer.benchmarks": "benchmarks",
}
SUBPACKAGES = [f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder)]

setup(package_dir=FOLDERS, packages=[*FOLDERS, *SUBPACKAGES], options={"editable_wheel": {"mode": "strict"}})
