"""`fuse`, `unfuse` and `explain`: put a model on the kernels in place, take it off, and say what runs where."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from torch import nn

from fusedformer import huggingface
from fusedformer.graphs import Graphs
from fusedformer.layer.quantized import adopt_quantized, explain_quantized, holds_quantized, release_quantized
from fusedformer.nn.dropin import become, why_stock_runs
from fusedformer.nn.layers import TransformerDecoderLayer, TransformerEncoderLayer
from fusedformer.nn.readers import find_reads
from fusedformer.nn.stack import (
    overridden_block,
    why_children_are_called,
    why_layers_are_called,
    why_padding_is_computed,
)
from fusedformer.nn.transformer import DROP_INS, Transformer, TransformerDecoder, TransformerEncoder, adopt
from fusedformer.traced import classes
from fusedformer.traced.blocks import FusedMlp, FusedNorm
from fusedformer.traced.sdpa import FusedAttention

Model = TypeVar("Model", bound=nn.Module)

_STOCK = {drop_in: stock for stock, drop_in in DROP_INS.items()}
_STACKS = (TransformerEncoder, TransformerDecoder)
_LAYERS = (TransformerEncoderLayer, TransformerDecoderLayer)


def fuse(model: Model, *, drop_padding: bool = False, cuda_graphs: bool = False, fuse_loss: bool = False) -> Model:
    """Run the model's Transformer modules on the fused kernels. Works in place, and returns the model.

    Parameters, `state_dict` keys and hooks stay as they are. Calling it again replaces the options.

    Args:
        drop_padding: compute only real tokens and the padded ones that the model reads, in training too. The others
            come back as zeros, before any final norm. Without it that happens only where PyTorch would do the same,
            and in a Hugging Face classifier.
        cuda_graphs: replay as CUDA graphs the calls that would wait for Python: an encoder's, a stack's forward and
            backward in training, and each step of a Hugging Face model's `generate`.
        fuse_loss: in training with `labels`, a Hugging Face language model computes its loss with no logits, and
            returns None in their place.
    """
    _check_model(model)
    for module in model.modules():
        classes.release(module)
    _fuse_torch_modules(model, drop_padding, cuda_graphs)
    for _, module in reversed(list(_hand_written(model))):  # A module is recognised after those inside it.
        classes.adopt(module, (FusedNorm, FusedMlp, FusedAttention))
    if fusing := huggingface.fusing_in_use():
        fusing.fuse(model, drop_padding, cuda_graphs, fuse_loss)
    adopt_quantized(model)
    if fusing and holds_quantized(model):
        import_module("fusedformer.huggingface.quantized").make_savable(model)
    notes = explain(model)
    if not any(note.fused for note in notes):
        warnings.warn(f"fuse left this {type(model).__name__} as it was: {notes}", stacklevel=2)
    elif (share := _share_fused(model, notes)) < 0.5:
        message = f"fuse left most of this {type(model).__name__} alone ({1 - share:.0%} of its layers' weights)"
        warnings.warn(f"{message}:\n{notes}", stacklevel=2)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse` in place. Modules that were built as drop-ins become PyTorch's too."""
    _check_model(model)
    release_quantized(model)
    for module in model.modules():
        classes.release(module)
        if type(module) in _STOCK:
            become(module, _STOCK[type(module)])
        if isinstance(module, tuple(DROP_INS)):
            vars(module).update(vars(module).pop("_before_fuse", {}))
        if isinstance(module, tuple(_STOCK)) or type(module) in DROP_INS:
            for option in "drop_padding", "reads", "graphs":
                vars(module).pop(option, None)
    if fusing := huggingface.fusing_in_use():
        fusing.unfuse(model)
    return model


class Note(NamedTuple):
    name: str  # as in `named_modules`
    kind: str
    fused: bool
    reason: str  # why it is left alone, or calls its children instead of fusing them; empty if wholly fused

    def __str__(self) -> str:
        state = "left alone" if not self.fused else "partly fused" if self.reason else "fused"
        return f"{self.name or '(model)'} [{self.kind}]: {state}{', because ' if self.reason else ''}{self.reason}"


class Explanation(list[Note]):
    def __init__(self) -> None:
        self.padding: dict[str, str] = {}  # For each model or stack by name: why it computes its padding, or "".
        self.graphs: dict[str, str] = {}  # For each that keeps CUDA graphs: why it does not use them, or "".

    def __repr__(self) -> str:
        """Modules that differ only in their numbers and names, such as those of equal layers, share a line."""
        groups = defaultdict(list)
        for note in self:
            groups[note._replace(name="")].append(note.name)
        lines = [str(note._replace(name=_summarize(names))) for note, names in groups.items()]
        for name, reason in self.padding.items():
            lines.append(f"padding of {name or '(model)'}: {f'computed, because {reason}' if reason else 'dropped'}")
        for name, reason in self.graphs.items():
            lines.append(f"CUDA graphs of {name or '(model)'}: {f'off, because {reason}' if reason else 'on'}")
        return "\n".join(lines) or "it has no module that fuse knows"


def _summarize(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    first, *others = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(model)" for name in names)
    return f"{first}{' and others' if others else ''} ({len(names)} modules)"


def explain(model: nn.Module) -> Explanation:
    """What is fused at this moment, what is not, and why. Print it, or read its notes.

    A wholly fused module stands for all below it. `record_paths` tells which code each call then runs.
    """
    _check_model(model)
    notes, covered = Explanation(), set[nn.Module]()
    # Only a `Transformer` knows whether its decoder reads the source's padding, so it decides that on each call.
    sources = {module.encoder for module in model.modules() if type(module) is Transformer}
    hand_written = {module for _, module in _hand_written(model)}
    for name, module in model.named_modules():
        if module not in covered and (reason := huggingface.why_too_old(module)):
            covered.update(module.modules())
            notes.append(Note(name, type(module).__name__, False, reason))
        elif module not in covered and isinstance(module, tuple(DROP_INS)):
            fused, reason = _state(module)
            if isinstance(module, _STACKS + _LAYERS) and not reason:
                covered.update(module.modules())
                if module.drop_padding and module not in sources and (reason := why_padding_is_computed(module)):
                    reason = f"{reason}, so padding is computed"
            notes.append(Note(name, type(module).__name__, fused, reason))
            if isinstance(module, _STACKS) and module.drop_padding and module not in sources:
                notes.padding[name] = why_padding_is_computed(module)
            if isinstance(module, _STACKS) and module.graphs is not None:
                notes.graphs[name] = module.graphs.failure or why_layers_are_called(module.layers, module.layer_kind)
        elif module in hand_written and isinstance(module, classes.Fused):
            kind = f"{'attention of ' if isinstance(module, FusedAttention) else ''}{type(module).__name__}"
            notes.append(Note(name, kind, True, module.why_stock()))
    if fusing := huggingface.fusing_in_use():
        notes.extend(map(Note._make, fusing.explain(model)))
        notes.padding.update(fusing.explain_padding(model))
        notes.graphs.update(fusing.explain_graphs(model))
    notes.extend(map(Note._make, explain_quantized(model)))
    return notes


def _hand_written(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules outside any Hugging Face model, each before those inside it."""
    if not huggingface.is_model(module):
        yield name, module
        for child_name, child in module.named_children():
            yield from _hand_written(child, f"{name}.{child_name}" if name else child_name)


def _share_fused(model: nn.Module, notes: Explanation) -> float:
    """The fused share of the weights in containers, which hold a model's layers but seldom its embeddings or heads."""
    fusing, outside = huggingface.fusing_in_use(), dict(_hand_written(model))
    fused = {x for note in notes if note.fused and note.name in outside for x in outside[note.name].modules()}
    fused.update(fusing.fused_modules(model) if fusing else ())
    fused.update(x for x in model.modules() if type(x).__module__.startswith("fusedformer.models."))
    containers = [x for x in model.modules() if isinstance(x, nn.ModuleList | nn.Sequential)]
    layers = {x for container in containers for x in container.modules() if not isinstance(x, nn.Embedding)}
    sizes = {x: sum(w.numel() for w in x.parameters(recurse=False) if not nn.parameter.is_lazy(w)) for x in layers}
    return sum(sizes[x] for x in layers & fused) / total if (total := sum(sizes.values())) else 1.0


def _state(module: Any) -> tuple[bool, str]:
    if type(module) in DROP_INS:
        return False, "fuse has not been called on it"
    if not isinstance(module, tuple(_STOCK)):
        return False, "it is a subclass, whose own code keeps running"
    if reason := why_stock_runs(next(stock for stock in DROP_INS if isinstance(module, stock))):
        return False, reason
    if "forward" in vars(module):
        return True, "it has its own forward"
    if isinstance(module, _STACKS):
        return True, why_layers_are_called(module.layers, module.layer_kind)
    return True, why_children_are_called(module) if isinstance(module, _LAYERS) else ""


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _fuse_torch_modules(model: nn.Module, drop_padding: bool, cuda_graphs: bool) -> None:
    adopt(model)
    in_a_stack = set[nn.Module]()  # a stack drops padding once for its layers
    dropping: list[nn.Module] = []
    for module in model.modules():
        if isinstance(module, _STACKS + _LAYERS):
            module.drop_padding = drop_padding and module not in in_a_stack
            vars(module).pop("reads", None)
            dropping += [module] if module.drop_padding else []
        if isinstance(module, _STACKS):
            in_a_stack.update(module.modules())
            module.graphs = Graphs() if cuda_graphs else None
        # In a subclass, PyTorch's inference shortcut would skip the fused attention and any overridden block.
        elif isinstance(module, nn.TransformerEncoder) and any(map(overridden_block, module.layers)):
            _switch_off(module, "use_nested_tensor")
        elif isinstance(module, nn.TransformerEncoderLayer) and not isinstance(module, TransformerEncoderLayer):
            _switch_off(module, "activation_relu_or_gelu")
    if dropping:
        for module, reads in find_reads(model, dropping).items():
            vars(module)["reads"] = reads


def _switch_off(module: nn.Module, flag: str) -> None:
    vars(module).setdefault("_before_fuse", {flag: getattr(module, flag, False)})
    setattr(module, flag, False)
