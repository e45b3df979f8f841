"""Every private name of PyTorch and Triton that we use, and Triton's launch ABI. Look here first after an upgrade."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch, _pytree, checkpoint

# Before this, `torch.compile` breaks its graph at some tensor methods, such as `unflatten`, under a function mode.
COMPILES_FUNCTION_MODES = torch.__version__ >= "2.14"
HAS_TRITON = importlib.util.find_spec("triton") is not None
_C: Any = torch._C

# PyTorch: results depend on these, so the import fails if one is gone.

TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
is_wrapper, to_copy = _python_dispatch.is_traceable_wrapper_subclass, torch.ops.aten._to_copy
without_dispatch_modes, without_autocast = _python_dispatch._disable_current_modes, _C._DisableAutocast
below_autograd, below_version_counters = _C._AutoDispatchBelowAutograd, _C._AutoDispatchBelowADInplaceOrView
count_dispatch_modes, in_func_transform = _C._len_torch_dispatch_stack, _C._are_functorch_transforms_active
has_storage, may_hook_saved_tensors = _C._has_storage, _C._autograd._saved_tensors_hooks_is_enabled
safe_softmax, unfused_sdpa = torch.ops.aten._safe_softmax, torch.ops.aten._scaled_dot_product_attention_math
encoder_layer_forward: Any = torch._transformer_encoder_layer_fwd  # The fast path of `nn.TransformerEncoderLayer`.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)  # `torch.export` puts these in place of a module's weights.
LAYER_BLOCKS = ("_sa_block", "_mha_block", "_ff_block")  # The methods that a torch.nn layer's forward calls.
CALL_METHODS = ("forward", "__call__", "_call_impl", "__getattr__")  # What calling any module goes through.
FX_TRACER = "torch.fx._symbolic_trace"  # While `torch.export` traces, this wraps the methods of `nn.Module`.
SHARDED_MARK = "_is_fsdp_managed_module"  # FSDP sets this on each module whose weights it moves.
COMPILED_CHILD, REPLICA_MARK = "_orig_mod", "_is_replica"  # Attributes that torch.compile and DataParallel set.
_SELECTIVE_MODES = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It never runs under torch.compile, and PyTorch's wrapper for that would double its cost.


@contextmanager
def outside_vmap() -> Iterator[None]:
    """Pause `torch.vmap`, and the older one behind `is_grads_batched=True`. Both refuse random operators."""
    older = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
    with temporarily_clear_interpreter_stack(), _C._ExcludeDispatchKeyGuard(older):
        yield


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_symbolic_mode() -> bool:
    """Whether `make_fx` is recording, or operators run on shapes alone."""
    return any(_C._get_dispatch_mode(getattr(_C._TorchDispatchModeKey, key)) is not None for key in ("PROXY", "FAKE"))


def in_selective_mode() -> bool:
    return any(isinstance(mode, _SELECTIVE_MODES) for mode in _python_dispatch._get_current_dispatch_mode_stack())


def is_checkpointing() -> bool:
    """Whether this may be either pass of a checkpoint. The reentrant kind runs inside an `autograd.Function`."""
    in_function = not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    in_backward = _C._current_graph_task_id() != -1
    return in_function or in_backward or _C._autograd._top_saved_tensors_default_hooks(True) is not None


def plain_parts(tensor: Any) -> list[Tensor]:
    """The tensor or, for a subclass such as a quantised weight, the tensors that it wraps."""
    if not is_wrapper(tensor):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]


def is_lazy(tensor: Tensor) -> bool:
    """Whether PyTorch negates this tensor's memory on reading it, or holds its zeros in no memory at all."""
    return tensor.is_neg() or tensor._is_zerotensor()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def has_cuda_autocast_rule(operator: str) -> bool:
    return _C._dispatch_has_kernel_for_dispatch_key(operator, "AutocastCUDA")


def nested_lengths(x: Tensor) -> Tensor:
    """The length of each sequence in a nested tensor of the strided layout, on the host."""
    return x._nested_tensor_size()[:, 0]


def nested_like(values: Tensor, x: Tensor) -> Tensor:
    layout = x._nested_tensor_size(), x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(values.flatten(), *layout)


def children_of(module: Any) -> dict[str, Any]:
    return module._modules


def parameters_of(module: Any) -> dict[str, Any]:
    return module._parameters


def tables_of(module: Any) -> list[dict[Any, Any]]:
    """The dicts of a module's parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def hook_tables(module: Any) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def has_hooks(module: Any) -> bool:
    own = module.__dict__  # This is faster than going through the attribute lookup of `nn.Module`.
    return bool(
        own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    )


def global_hook_tables() -> tuple[dict[int, Any], ...]:
    forward = torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks
    return *forward, torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks


def remove_pre_hook(module: Any, key: int) -> None:
    """For a hook that takes keywords. Its handle would not survive a copy of the module."""
    del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def has_one_input_weight(attention: Any) -> bool:
    """Whether an `nn.MultiheadAttention` stacks its three projections in `in_proj_weight`."""
    return attention._qkv_same_embed_dim


def bind_checkpointed_functions(bind: Callable[[Any], Any]) -> None:
    """Pass the function of each future checkpoint through `bind`, as its forward begins.

    PyTorch restores the random generators and autocast for the repeated forward, but has no hook for other state.
    """

    def binding(method: Callable[..., Any]) -> Any:
        return functools.wraps(method)(lambda owner, function, *args, **kw: method(owner, bind(function), *args, **kw))

    reentrant, frame = checkpoint.CheckpointFunction, checkpoint._CheckpointFrame
    reentrant.forward, frame.__init__ = staticmethod(binding(reentrant.forward)), binding(frame.__init__)  # type: ignore


# PyTorch: these only save host time. Without one, its public equivalent is used, or else nothing is replayed.

missing_for_replay: list[str] = []


def _optional(path: str, public: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        missing_for_replay.extend([] if public else [path])
        return public


current_device = _optional("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _optional("_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
copy_each = _optional("_foreach_copy_", lambda targets, sources: list(map(Tensor.copy_, targets, sources)))
_multiply_each = _optional("_foreach_mul", lambda tensors, factor: [x * factor for x in tensors])
matmul_precision = _optional("_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision)
SDPA_SWITCHES = [
    _optional(f"_C._get_{name}_sdp_enabled", getattr(torch.backends.cuda, f"{name}_sdp_enabled"))
    for name in ("cudnn", "flash", "mem_efficient", "math")
]
saved_tensor_hooks = _optional("_C._autograd._top_saved_tensors_default_hooks")
weak_reference, is_alias = _optional("_C._WeakTensorRef"), _optional("_C._is_alias_of")
# Compiled PyTorch code allocates and views through these, which skip the dispatcher.
empty_on_gpu, empty_on_cpu, reinterpret = (
    _optional(f"_C._dynamo.guards.{name}")
    for name in ("_empty_strided_cuda", "_empty_strided_cpu", "_reinterpret_tensor")
)
identity_of, base_of, schema_of, bare_call = map(attrgetter, ("_cdata", "_base", "_schema", "_op"))
for _path in "Tensor._cdata", "Tensor._base", "ops.aten.add.Tensor._schema", "ops.aten.add.Tensor._op":
    _optional(_path)
_count_function_modes, _default_device = _optional("_C._len_torch_function_stack"), _optional("utils._device")


def clone_each(tensors: Any) -> list[Tensor]:
    return list(_multiply_each(list(tensors), 1))


def has_function_modes() -> bool:
    """The mode that sets a default device is harmless, and is not counted."""
    return _count_function_modes() > (_default_device.CURRENT_DEVICE is not None)


# Triton


def _has_direct_launch() -> bool:
    """Whether the names below exist. They only save host time: without them, launches go through Triton's own code."""
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    attributes = {*JITFunction.__init__.__code__.co_names, *CompiledKernel.__init__.__code__.co_names}
    return {"device_caches", "packed_metadata", "_init_handles"} <= attributes.union(dir(CompiledKernel))


HAS_DIRECT_LAUNCH = HAS_TRITON and _has_direct_launch()
ACTIVE_DRIVER = "_active"  # The attribute of `triton.runtime.driver`; reading `active` would start the real driver.


def specialization_of(kernel: Any, device: Any, args: tuple[Any, ...]) -> Any:
    """What Triton's argument binder says about the variant that these arguments need."""
    return kernel.device_caches[device][4](*args)[1]


def load_on_gpu(compiled: Any) -> None:
    compiled._init_handles()


def launcher_of(compiled: Any, programs: int, stream: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function that launches a loaded kernel, and the arguments that precede the kernel's own."""
    return compiled.run, (programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None)


def with_first_statements(kernel: Any, statements: str) -> Any:
    """A copy of a jit function whose body begins with these statements."""
    from triton import jit

    copy, lines = jit(kernel.fn, do_not_specialize=kernel.do_not_specialize), kernel.src.splitlines()
    first = kernel.parse().body[0].body[0]
    lines.insert(first.lineno - 1, " " * first.col_offset + statements)
    copy._unsafe_update_src("\n".join(lines))
    return copy


def compile_c(source: str, folder: str) -> None:
    """Build an extension with the compiler and the headers that Triton would use."""
    if build := getattr(importlib.import_module("triton.runtime.build"), "_build", None):
        build("probe", source, folder, [], [], [], [])


def extend_interpreted_tensor(name: str, method: Any) -> None:
    """The interpreter patches `tl.tensor` for each launch. This adds one method to that patch."""
    interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor
    interpreter._patch_lang_tensor = lambda tensor, scope: (patch(tensor, scope), scope.set_attr(tensor, name, method))


def triton_ir() -> Any:
    return importlib.import_module("triton._C.libtriton").ir
