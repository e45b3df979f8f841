"""Replaces each of PyTorch's CUDA kernels by the CPU's, with a GPU's rules on devices, syncs and random numbers."""

import threading
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from stand_in_gpu.memory import current_capture, empty_on, enqueue, on_host, unobserved

aten = torch.ops.aten
# These launch no kernel, so PyTorch's own run.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "_efficientzerotensor", "record_stream", "is_pinned", "is_set_to"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
}
_INDEXING = ("index", "index_put_", "_index_put_impl_")
_DRAWING = threading.RLock()
_library = torch.library.Library("aten", "IMPL")

# What only a GPU's kernels take.
_ON_THE_CPU = {
    aten.mm.dtype: lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    aten.histc.default: lambda x, *args: aten.histc(x.float(), *args).to(x.dtype),
    aten._softmax.default: lambda x, dim, widen: x.softmax(dim, torch.float32 if widen else None),
    aten._log_softmax.default: lambda x, dim, widen: x.log_softmax(dim, torch.float32 if widen else None),
    **{
        operator.default: lambda d_y, y, dim, dtype, run=operator: run(d_y, y, dim, d_y.dtype).to(dtype)
        for operator in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
}


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _on_meta(x):
    if isinstance(x, Tensor) and (x.is_cuda or x.dim()):
        return empty_on("meta", x)
    return torch.device("meta") if isinstance(x, torch.device) else x


def _check_devices(operator, args, keywords):
    """Raise where a GPU would refuse a tensor on the host. Return whether the call waits for the GPU."""
    name, host_tensors = operator.overloadpacket.__name__, [x for x in _tensors((args, keywords)) if x.is_cpu]
    if name == "copy_":
        is_blocking = not (args[2:] and args[2])
        return bool(host_tensors) and (is_blocking or (current_capture() and not host_tensors[0].is_pinned()))
    indices = _tensors(args[1]) if name in _INDEXING else []
    if any(x.dim() and not any(x is index for index in indices) for x in host_tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found cuda:0 and cpu")
    if indices:
        masks = [x for x in indices if x.dtype == torch.bool]
        is_fill = name != "index" and len(indices) == len(masks) == 1 and args[2].is_cpu and masks[0].is_cuda
        return not is_fill and bool(host_tensors or masks)
    has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags and keywords.get("output_size") is None
    return has_dynamic_shape or torch.Tag.data_dependent_output in operator.tags


@contextmanager
def _drawing_from(generator):
    """The CPU's generator is seeded from the seed and the offset of the GPU's, which moves on."""
    generator = generator or torch.cuda.default_generators[0]
    with _DRAWING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
        generator.set_offset(generator.get_offset() + 4)
        yield


def _kernel_of(operator):
    schema, draws = operator._schema, torch.Tag.nondeterministic_seeded in operator.tags
    outs = [argument.name for argument in schema.arguments if argument.is_out]
    is_in_place = schema.is_mutable and not outs and all(result.alias_info for result in schema.returns)

    @unobserved()
    def kernel(*args, **keywords):
        if _check_devices(operator, args, keywords):
            torch.cuda.current_stream().synchronize()
        generator = keywords.pop("generator", None)
        # A Python number may arrive where the schema has a tensor, which only the choice of an overload takes.
        typed = zip(args, schema.arguments, strict=False)
        has_number = any(type(x) in (int, float, bool) and str(argument.type) == "Tensor" for x, argument in typed)
        run = _ON_THE_CPU.get(operator, operator.overloadpacket if has_number else operator)

        def bound(args, keywords):
            def compute():
                with _drawing_from(generator) if draws else nullcontext():
                    return run(*args, **keywords)

            return compute

        if is_in_place or not schema.returns:
            enqueue(bound(*on_host((args, keywords))))
            return args[0] if schema.returns else None
        # The results are computed into new memory and then copied. A capture computes only their shapes.
        given = [keywords[name] for name in outs]
        host_args, host_keywords = on_host((args, keywords))
        compute = bound(host_args, host_keywords | {name: host_keywords[name].clone() for name in outs})
        meta_args, meta_keywords = tree_map(_on_meta, (args, keywords)) if (captured := current_capture()) else ((), {})
        values = run(*meta_args, **meta_keywords) if captured else compute()
        if outs:
            results = [
                x if x.shape == y.shape else x.resize_(y.shape) for x, y in zip(given, _tensors(values), strict=True)
            ]
            results = tuple(results) if len(results) > 1 else results[0]
        else:
            results = tree_map_only(Tensor, lambda x: empty_on("cuda", x), values)
        places = on_host(_tensors(results))

        def store():
            for place, value in zip(places, _tensors(compute() if captured else values), strict=False):
                if place.numel():
                    place.copy_(value)

        enqueue(store)
        return results

    return kernel


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]


def _rms_norm(x, shape, weight=None, eps=None):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    y = wide * (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (y if weight is None else y * weight).to(x.dtype)


def install_operators():
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        has_kernel = full_name == "aten::copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if full_name.startswith("aten::") and has_kernel and name not in _KEPT:
            operator = getattr(getattr(aten, name), overload or "default")
            _library.impl(operator, _kernel_of(operator), "CUDA", allow_override=True)
    for key in "CUDA", "AutogradCUDA":  # These two would choose fused kernels that a CPU lacks.
        _library.impl(aten.scaled_dot_product_attention.default, _attention, key, allow_override=True)
        _library.impl(aten.rms_norm.default, _rms_norm, key, allow_override=True)
    torch.backends.cudnn.enabled = False
