"""Modules whose weights are in eight bits: the Linear that a model's own code calls, and changes of their dtype."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.kernels.common.quantized import Quantized, why_no_fp8
from fusedformer.kernels.gemm.api import linear
from fusedformer.kernels.gemm.formats import read_weight, rebuilt, scheme_of, transposed
from fusedformer.kernels.runtime.backend import device_obstacle, is_strided
from fusedformer.kernels.runtime.compat import parameters_of

from .adapters import base_of, is_lora
from .fp8_copy import FEEDS_FP8, input_for, mark_norms
from .plain import is_conv1d, is_quantized

_SCHEMES = "quantized_as"  # Set on a module with a quantised weight anywhere inside it.
ROUNDED = "rounded_by_quantize"  # Set on a module whose own weights we quantised, and not the user with torchao.
_NO_MERGE = (
    "an adapter cannot be merged into a weight in eight bits or taken out of one, since rounding would lose most of "
    "its term. Leave it as it is, or call merge_and_unload() before ff.quantize"
)
_LOAD_FIRST = "Load the state_dict into a model that is not quantised, and quantise that afterwards"


class Castable(nn.Module):
    """Lets `.to` and `load_state_dict` cast the quantised weights below a module, which torchao's tensors do not.

    Their eight bits and their float32 scales stay, so a cast loses nothing. Only the dtype that they stand for changes.
    """

    def _apply(self, fn: Any, *args: Any, **keywords: Any) -> Any:
        return super()._apply(functools.partial(_convert, fn), *args, **keywords)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any) -> None:
        """This runs before those of the modules below, so an error leaves them as they were."""
        if holds_quantized(self) and not metadata.get("assign_to_params_buffers"):
            for name, weight in self.named_parameters(prefix.removesuffix(".")):
                if (scheme := scheme_of(weight)) and name in state:
                    if type(state[name]) is not type(weight):
                        raise ValueError(f'{name} is not quantised as "{scheme}", as in the model. {_LOAD_FIRST}')
                    state[name] = rebuilt(state[name], dtype=weight.dtype)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def _convert(convert: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    if not scheme_of(tensor):
        return convert(tensor)

    def moved(part: Tensor) -> Tensor:
        """As integers, which `Module.to` moves and does not cast. `Module.type` casts them too."""
        bits = convert(part.view(getattr(torch, f"int{8 * part.element_size()}")))
        return part.to(bits.device) if bits.is_floating_point() else bits.view(part.dtype)

    return rebuilt(tensor, moved, dtype=convert(tensor.scale.new_empty(0, dtype=tensor.dtype)).dtype)


class QuantizedLinear(nn.Linear, Castable):
    """A Linear whose weight is one of torchao's tensors, multiplied by our GEMM."""

    def forward(self, input: Tensor) -> Tensor:
        weight = read_weight(self.weight)
        if type(weight) is not Quantized or not is_strided(input):
            return F.linear(input, self.weight, self.bias)
        return linear(input_for(weight, input), weight, self.bias)

    def __delattr__(self, name: str) -> None:
        """An adapter that was added after quantising begins its merge by deleting the weight."""
        if name == "weight" and ROUNDED in vars(self) and is_quantized(self):
            _refuse_merge()
        super().__delattr__(name)


def _refuse_merge(*args: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError(_NO_MERGE)


def adopt_quantized(model: nn.Module) -> None:
    """Give each Linear with a weight in one of the two schemes our forward, and mark the modules round it."""
    _unmark(model)
    _turn_conv1ds(model)
    if not any(map(scheme_of, model.parameters())):
        return
    for module in model.modules():
        if not (schemes := set(map(scheme_of, module.parameters())) - {""}):
            continue
        vars(module)[_SCHEMES] = tuple(schemes)
        if type(module) is nn.Linear:
            module.__class__ = QuantizedLinear
        for weight in filter(scheme_of, module.parameters(recurse=False)):
            weight.requires_grad = False  # `from_pretrained` marks them as trainable.
        if is_lora(module) and ROUNDED in vars(base_of(module)):
            vars(module).update(dict.fromkeys(["merge", "unmerge"] if module.merged else ["merge"], _refuse_merge))
        mark_norms(module)


def _turn_conv1ds(model: nn.Module) -> None:
    """Make a Linear of each quantised Conv1D. torchao cannot multiply one, and tensor cores need FP8 as [out, in].

    Its `state_dict` keeps Conv1D's layout, which is what `from_pretrained` expects.
    """
    holders = defaultdict(list)
    for module in filter(is_conv1d, model.modules()):
        holders[id(parameters_of(module).get("weight"))].append(module)
    for modules in holders.values():
        if not scheme_of(matrix := transposed(parameters_of(modules[0]).get("weight"))):
            continue
        weight = nn.Parameter(matrix, requires_grad=False)
        for module in modules:
            module.__class__ = nn.Linear
            parameters_of(module)["weight"] = weight
            vars(module).update(out_features=weight.shape[0], in_features=weight.shape[1])
            module.register_state_dict_post_hook(_transpose_entry)
            module.register_load_state_dict_pre_hook(_transpose_entry)


def _transpose_entry(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (key := f"{prefix}weight") in state:
        state[key] = transposed(state[key])


def holds_quantized(module: nn.Module, scheme: str = "") -> bool:
    """Whether it did when it was fused. Its own code would then launch our kernels too, and more of them."""
    return scheme in vars(module).get(_SCHEMES, ()) if scheme else _SCHEMES in vars(module)


def release_quantized(model: nn.Module) -> None:
    """Undo `adopt_quantized`, so that torchao multiplies the weights.

    It cannot do so for an `nn.MultiheadAttention`, whose weights therefore become ordinary ones of the same values.
    """
    _unmark(model)
    attentions = [x for x in model.modules() if isinstance(x, nn.MultiheadAttention) and ROUNDED in vars(x)]
    for module in [part for attention in attentions for part in attention.modules()]:
        for name, weight in parameters_of(module).items():
            if scheme_of(weight):
                parameters_of(module)[name] = nn.Parameter(weight.dequantize(), requires_grad=False)
        vars(module).pop(ROUNDED, None)


def _unmark(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_SCHEMES, None)
        vars(module).pop(FEEDS_FP8, None)
        if type(module) is QuantizedLinear:
            module.__class__ = nn.Linear  # type: ignore[assignment]


def explain_quantized(model: nn.Module) -> Iterator[tuple[str, str, bool, str]]:
    """The fields of a `Note` for each kind of quantised weight in the model, with what multiplies it."""
    states = set()
    for module in model.modules():
        for weight in parameters_of(module).values():
            if scheme := scheme_of(weight):
                reason = device_obstacle(weight.device) or (why_no_fp8(weight.device) if scheme == "fp8" else "")
                reason = reason and f"{reason}, so PyTorch's operators multiply them, with the same rounding"
                if type(module) is nn.Linear:
                    reason = "they were quantised after fuse, so torchao multiplies those of a Linear that is called"
                states.add((scheme, reason))
    return (("", f"weights in {scheme}", True, reason) for scheme, reason in sorted(states))
