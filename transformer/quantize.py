"""`quantize`: stores a model's projections in eight bits, as torchao's tensors, and runs them on the kernels."""

import dis
import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from fusedformer import huggingface
from fusedformer.fuse import Model, explain, fuse
from fusedformer.kernels.common.quantized import LEAST_AMAX
from fusedformer.kernels.gemm.formats import rebuilt, scheme_of, transposed
from fusedformer.kernels.runtime.compat import children_of, has_one_input_weight, is_wrapper, parameters_of
from fusedformer.layer.adapters import base_of, is_lora
from fusedformer.layer.plain import is_conv1d, is_quantized, why_not_plain
from fusedformer.layer.quantized import ROUNDED, adopt_quantized
from fusedformer.layer.weights import LINEARS
from fusedformer.models.blocks import Experts
from fusedformer.nn.attention import MultiheadAttention
from fusedformer.nn.dropin import DropIn
from fusedformer.traced.blocks import FusedMlp
from fusedformer.traced.classes import stock_class
from fusedformer.traced.sdpa import FusedAttention
from fusedformer.unchanged import SavedState

Scheme = Literal["fp8", "int8-weights"]
_LAYERS = (nn.ModuleList, DropIn, FusedMlp, FusedAttention)  # What lies below one of these is part of a layer.


class _Place(NamedTuple):
    """Where a weight is held."""

    module: Any
    name: str

    @property
    def weight(self) -> Any:
        return parameters_of(self.module)[self.name]


def quantize(model: Model, scheme: Scheme, **fuse_options: Any) -> Model:
    """Store the weights of the model's projections, feed-forward blocks and experts in eight bits, for inference.

    Works in place, fuses too, and returns the model. The answers change a little: `compare` measures how much. If this
    raises, the model is left as it was.

    Args:
        scheme: "fp8" rounds the weights and each product's input, which doubles the tensor cores' rate.
            "int8-weights" rounds only the weights, for decoding. It takes a head too, unless that is tied.
        fuse_options: passed to `fuse`. Without any, a model that is already fused keeps the options it has.
    """
    check_scheme(scheme)
    notes, before = explain(model), SavedState(model)
    is_fused = _is_ours(model) or any(note.fused for note in notes if not note.kind.startswith("weights"))
    try:
        if fuse_options or not is_fused:
            fuse(model, **fuse_options)
        _replace_weights(model, scheme)
    except BaseException:
        before.restore()
        raise
    return model


def check_scheme(scheme: Any) -> None:
    if scheme not in get_args(Scheme):
        raise ValueError(f'scheme must be "fp8" or "int8-weights", got {scheme!r}')
    try:
        import_module("torchao.quantization")
    except ImportError as error:
        raise ImportError('quantising needs torchao: pip install "fusedformer[quantize]"') from error


def _replace_weights(model: nn.Module, scheme: Scheme) -> None:
    if other := {scheme_of(weight) for weight in model.parameters()} - {"", scheme}:
        raise ValueError(f'the model is quantised as "{other.pop()}" already; load it anew to try "{scheme}"')
    fusing = huggingface.fusing_in_use()
    chosen = set(_in_layers(model, set(fusing.fused_modules(model) if fusing else ())))
    chosen.update(_heads(model) if scheme == "int8-weights" else ())
    holders = defaultdict(list)
    for module in model.modules():
        for name, weight in parameters_of(module).items():
            holders[id(weight)].append(_Place(module, name))
    # A weight that something else reads too stays as it is. Quantising it would keep two copies.
    shared = [places for places in holders.values() if chosen.issuperset(places)]
    advice = _advice_on_adapters(model)
    if not shared:
        message = f"this {type(model).__name__} has no layer with weights that can be quantised"
        raise ValueError(f"{message}: {advice}" if advice else message)
    if advice:
        warnings.warn(advice, stacklevel=3)
    for places in shared:
        if scheme_of(weight := places[0].weight) or nn.parameter.is_lazy(weight):
            continue
        # It is left alone if it is quantised in another way, or if all of its heads were pruned.
        if is_wrapper(weight) or weight.element_size() == 1 or not weight.is_floating_point() or not weight.numel():
            continue
        is_turned = is_conv1d(places[0].module)
        rounded = transposed(_in_eight_bits(weight.T, scheme)) if is_turned else _in_eight_bits(weight, scheme)
        stored = nn.Parameter(rounded, requires_grad=False)
        for module, name in places:
            parameters_of(module)[name], vars(module)[ROUNDED] = stored, True
    adopt_quantized(model)
    if fusing:
        import_module("fusedformer.huggingface.quantized").make_savable(model, scheme)


def _reads_its_base(module: nn.Module) -> bool:
    """Whether this is one of PEFT's layers that may need its base layer's weight. Plain LoRA only calls that layer."""
    return "base_layer" in children_of(module) and not (is_lora(module) and not module.lora_variant)


def _advice_on_adapters(model: nn.Module) -> str:
    bases = [base_of(module) for module in model.modules() if _reads_its_base(module)]
    count = sum(not is_quantized(base) for base in bases if _is_linear(base) or isinstance(base, nn.MultiheadAttention))
    advice = "have an adapter that may read their weights, and are not quantised. Call merge_and_unload() first"
    return f"{count} modules {advice}" if count else ""


@torch.no_grad()
def _in_eight_bits(weight: Tensor, scheme: Scheme) -> Tensor:
    """With a scale for each row, computed in float32. A row of zeros gets one too."""
    ao: Any = import_module("torchao.quantization")
    exact, rows = weight.float().contiguous(), ao.PerRow()
    if scheme == "int8-weights":
        return rebuilt(ao.Int8Tensor.from_hp(exact, rows, scale=_int8_scales(exact)), dtype=weight.dtype)
    found = ao.Float8Tensor.from_hp(exact, granularity=rows, hp_value_lb=LEAST_AMAX)
    # These two say how torchao itself multiplies the weight, should the model be unfused.
    product = import_module("torchao.float8.inference").Float8MMConfig(use_fast_accum=True)
    workflows = import_module("torchao.quantization.quantize_.workflows")
    inputs = workflows.QuantizeTensorToFloat8Kwargs(granularity=rows, hp_value_lb=LEAST_AMAX)
    return rebuilt(found, mm_config=product, act_quant_kwargs=inputs, dtype=weight.dtype)


def _int8_scales(weight: Tensor) -> Tensor:
    """For each row, a scale that clips nothing, and that rounds the columns with the largest weights well.

    In language models those few columns meet activations that are thousands of times the usual size.
    """
    sizes = weight.abs()
    candidates = sizes.amax(-1, True).clamp(min=LEAST_AMAX) / 127 * torch.linspace(1, 1.3, 64, device=weight.device)
    peaks = sizes.amax(-2, True)
    largest, columns = peaks.topk(min(8, weight.shape[-1]))
    importance = (largest / peaks.median(-1, True).values.clamp(min=LEAST_AMAX)).clamp(max=100) ** 6
    steps = weight.take_along_dim(columns, -1)[..., None, :] / candidates[..., None]
    # In units of the scale, each ordinary column is expected to add a squared error of 1/12.
    errors = ((steps.round() - steps).square() * importance[..., None, :]).sum(-1) + weight.shape[-1] / 12
    return candidates.gather(-1, (errors * (candidates / candidates[..., :1]).square()).argmin(-1, True))


def _in_layers(module: Any, fused: set[nn.Module], is_layer: bool = False) -> Iterator[_Place]:
    """The weights to quantise below this module. `fused` holds the modules of the Hugging Face models that are."""
    if huggingface.is_model(module):
        if module not in fused:
            return
        is_layer = False
    is_layer, children = is_layer or isinstance(module, _LAYERS), children_of(module)
    if isinstance(module, nn.MultiheadAttention):  # It reads the weights of its `out_proj`.
        if not (why_not_plain(module, (MultiheadAttention,)) or why_not_plain(module.out_proj, LINEARS)):
            names = ["in_proj_weight"] if has_one_input_weight(module) else [f"{x}_proj_weight" for x in "qkv"]
            yield from (_Place(module, name) for name in names)
            yield _Place(module.out_proj, "weight")
        return
    if type(module) is Experts or (module in fused and _are_our_experts(module)):
        yield from (_Place(module, name) for name, x in module.named_parameters(recurse=False) if x.dim() == 3)
    for name, child in children.items():
        # PEFT writes `modules_to_save` into an adapter's file, which cannot hold eight bits.
        if child is None or _reads_its_base(child) or name == "modules_to_save":
            continue
        if not (is_lora(child) or _is_linear(child)):
            yield from _in_layers(child, fused, is_layer)
        elif is_layer and not _stays_exact(module, name):
            if _is_linear(linear := base_of(child) if is_lora(child) else child):  # An adapter's own Linears stay.
                yield _Place(linear, "weight")


def _is_linear(module: nn.Module) -> bool:
    """One with hooks still counts, since it can be called. One that is offloaded, or has its own code, does not."""
    is_known = type(module) in LINEARS or is_conv1d(module)
    return is_known and "forward" not in vars(module) and why_not_plain(module, (type(module),)) in ("", "has hooks")


def _are_our_experts(module: nn.Module) -> bool:
    return import_module("fusedformer.huggingface.quantized").are_our_experts(module)


def _stays_exact(parent: nn.Module, name: str) -> bool:
    """Routers and decay gates do, being narrow and sensitive. So does a Linear whose weight other code reads."""
    if name in ("router", "decay") or "experts" in children_of(parent):
        return True
    return not isinstance(parent, (FusedMlp, DropIn)) and name in _read_directly(stock_class(parent))


@functools.cache
def _read_directly(kind: type) -> set[str]:
    """Each `name` for which this class's methods use the values of `name.weight`."""
    names = set()
    for title, method in inspect.getmembers(kind, inspect.isfunction):
        if title != "__init__":
            words = [step.argval for step in dis.get_instructions(inspect.unwrap(method))]
            for name, attribute, following in zip(words, words[1:], words[2:], strict=False):
                if attribute == "weight" and following not in ("dtype", "device", "shape") and isinstance(name, str):
                    names.add(name)
    return names


def _is_ours(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("fusedformer.models.") for kind in type(module).__mro__)


def _heads(model: Any) -> Iterator[_Place]:
    """The head of each model that generates. One with an adapter stays, since PEFT saves it in the adapter's file."""
    for module in model.modules():
        if huggingface.is_model(module):
            head = module.get_output_embeddings() if module.can_generate() else None
        else:
            head = children_of(module).get("head") if _is_ours(module) else None
        if head is not None and _is_linear(head):
            yield _Place(head, "weight")
