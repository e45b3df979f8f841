"""The Python side of runtime.c: the device's memory as CPU tensors, and the work that a capture notes down."""

import copy
import ctypes
import os
import weakref
from collections import defaultdict
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map

CPU = torch.device("cpu")
_empty_strided = torch.empty_strided  # The tests wrap this one.
_runtime = ctypes.CDLL(os.environ.pop("LD_PRELOAD"))  # Processes that the tests start get no device.
_runtime.stand_in_capture_of.restype, _runtime.stand_in_capture_of.argtypes = ctypes.c_long, [ctypes.c_void_p]
_graphs = defaultdict(list)  # for the number of each capture, its work
_errors = []  # An exception cannot pass through the runtime.


def empty_on(device, like):
    return _empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def on_host(tree):
    """The same addresses as CPU tensors. Like the nodes of a real graph, those keep no memory alive."""

    def alias(x):
        if isinstance(x, torch.device):
            return CPU
        if hasattr(x, "block_shape"):  # a tensor descriptor
            (descriptor := copy.copy(x)).base = alias(x.base)
            return descriptor
        if not isinstance(x, torch.Tensor) or not x.is_cuda:
            return x
        if not x.numel() or x._is_zerotensor():
            return empty_on(CPU, x).zero_()
        storage = x.untyped_storage()
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        view = _empty_strided((0,), (1,), dtype=x.dtype, device=CPU)
        view.set_(memory, x.storage_offset(), x.shape, x.stride())
        torch._C._set_conj(view, x.is_conj())
        return view

    return tree_map(alias, tree)


@contextmanager
def unobserved():
    """No mode, autocast or autograd sees what stands in for a kernel."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def current_capture():
    """Its number, or 0."""
    number = _runtime.stand_in_capture_of(torch._C._cuda_getCurrentRawStream(0))
    if number < 0:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
    return number


def enqueue(work):
    """Run it now or, in a capture, at each replay."""
    if number := current_capture():
        _graphs[number].append(work)
    else:
        work()


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _replay(number):
    try:
        with unobserved():
            for work in _graphs[number]:
                work()
    except BaseException as error:
        _errors.append(error)


def install_graphs():
    begin, replay = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay

    def capture_begin(graph, *args, **keywords):
        begin(graph, *args, **keywords)
        weakref.finalize(graph, _graphs.pop, current_capture(), None)

    def checked_replay(graph):
        replay(graph)
        if _errors:
            raise _errors.pop()

    _runtime.stand_in_set_replay(_replay)
    torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.replay = capture_begin, checked_replay
