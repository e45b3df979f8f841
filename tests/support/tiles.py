"""Runs attention under chosen tiles, whatever the table says."""

from fusedformer.benchmarks.tuning.attention import PLAIN
from fusedformer.kernels.runtime.tuned import trial


class _ByKernel(dict):
    def __contains__(self, key):
        return super().__contains__(key.split("/")[1])

    def __getitem__(self, key):
        fields = super().__getitem__(key.split("/")[1])
        return PLAIN | {"m": 64, "n": 32, "warps": fields.get("m", 64) // 16, "stages": 2, "registers": 0} | fields


def tiles(**by_kernel):
    """A context manager, as in `with tiles(forward={"lag": True})`."""
    return trial(_ByKernel(by_kernel))
