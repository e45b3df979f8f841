"""The pytest plugin that `run.py` loads: the tests take their GPU branches, and kernels run in the interpreter."""

import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves

from stand_in_gpu import memory, operators

with warnings.catch_warnings(action="ignore"):  # PyTorch warns of a replaced kernel.
    operators.install_operators()
memory.install_graphs()


def pytest_addoption(parser):
    parser.addoption("--interpret", action="store_true", help="interpret every kernel, which is slow")


def _replace_everywhere(function, replacement):
    for name, module in list(sys.modules.items()):
        if name.startswith("fusedformer.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def pytest_sessionstart(session):
    from fusedformer.kernels.runtime import backend, launch
    from support import interpreter

    interpret, use_kernels = launch.run, backend.use_kernels

    @memory.unobserved()
    def run(this, index):
        if any(isinstance(x, torch.Tensor) and x.is_cpu and x.numel() for x in tree_leaves(this.args)):
            raise ValueError(f"{this.name} was given a tensor on the host")
        this = this._replace(args=memory.on_host(this.args))
        memory.enqueue(lambda: interpret(this, index))

    def use_kernels_where_needed(op, *reasons):
        """The host code acts as if the kernels ran. The experts' PyTorch path would sync, so theirs do."""
        return use_kernels(op, *reasons) and (op == "experts" or backend.current_backend() == "triton")

    interpreter.install()
    _replace_everywhere(interpret, run)
    if not session.config.getoption("--interpret"):
        _replace_everywhere(use_kernels, use_kernels_where_needed)
