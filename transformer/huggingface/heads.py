"""Which padded positions of an encoder's result are read, so that `drop_padding` computes them.

An encoder cannot see the models round it. Its base model and that one's head each get a hook, which looks at them
before every call and leaves its findings on the encoder. Any other module round it may read every position.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.masking_utils import bidirectional_mask_function
from transformers.modeling_utils import PreTrainedModel

from fusedformer.huggingface.children import SHARDING, is_recorder, stock_class
from fusedformer.huggingface.compat import ACCELERATE_MARKS, attention_of
from fusedformer.huggingface.layouts import family_of, modeling_module
from fusedformer.huggingface.masks import PlannedMask, plan_mask
from fusedformer.huggingface.names import NAMES
from fusedformer.kernels.runtime import compat
from fusedformer.kernels.runtime.backend import can_sync
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_method, why_patched
from fusedformer.layer.plain import has_global_hooks, hooks_of

# What is read besides the real tokens. "base" is a model without a head: position 0, with zeros promised elsewhere.
Reads = Literal["base", "first", "marked", "all"]

_HEADS: dict[str, Reads] = {
    "SequenceClassification": "first",
    "MultipleChoice": "first",
    "NextSentencePrediction": "first",
    "TokenClassification": "marked",
    "MaskedLM": "marked",
    "PreTraining": "marked",
}
_WRAPPING_LIBRARIES = ("peft.", "torch.nn.parallel.", "torch._dynamo.", SHARDING)
_IGNORED_LABEL = -100
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Sequential)
_ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Mish, nn.LeakyReLU, nn.Sigmoid)
_PER_TOKEN = (*_CONTAINERS, *_ACTIVATIONS, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.CrossEntropyLoss)
_PER_TOKEN_LIBRARIES = ("transformers.activations", "peft.")


def watch(encoder: Any, owners: tuple[Any, ...]) -> None:
    """Prepare an encoder that lies inside these modules. The last of them is its base model."""
    base, readers = owners[-1], [module for module in owners[:-1] if not _only_hands_over(stock_class(module))]
    if _encoder_of(base) is not encoder:
        encoder.why_read = _is_unknown(base)
    elif readers and not (isinstance(readers[0], PreTrainedModel) and readers[0].base_model is base):
        encoder.why_read = _is_unknown(readers[0])
    else:
        _add_hook(base, _before_base)
        for head in readers:
            _add_hook(head, _before_head)


def forget(model: nn.Module) -> None:
    """Remove the hooks that `watch` gave this module."""
    for key, hook in list(compat.hook_tables(model)[0].items()):
        if hook in (_before_base, _before_head):
            compat.remove_pre_hook(model, key)


def refresh(model: nn.Module) -> None:
    """Bring the findings up to date without a call."""
    for hook in hooks_of(model):
        if hook in (_before_base, _before_head):
            hook(model, (), {})


def why_tokens_may_mix(root: nn.Module, home: str) -> str:
    """Why this module, or one inside it, may need the usual [batch, length, width] with its padding. Or "".

    `home` is the Python module of the model's family, whose classes are known.
    """
    modules: list[Any] = [root]
    unpatched: dict[type, Any] = {}
    for module in modules:  # The list grows by each one's children.
        if module is None:
            continue
        own = module.__dict__
        if type(module) not in unpatched and not _is_per_token(stock_class(module), home):
            return f"a {type(module).__name__} may mix tokens"
        if len(own.get("normalized_shape", ())) > 1 or own.get("chunk_size_feed_forward"):
            return f"a {type(module).__name__} expects [batch, length, width]"
        if reason := _why_hooked(module) or _why_patched(module, unpatched):
            return reason
        modules += children_of(module).values()
    return ""


def _only_hands_over(kind: type) -> bool:
    """Whether a module of this class gives its caller just what the model inside it returns."""
    return kind in (nn.ModuleList, nn.ModuleDict) or kind.__module__.startswith(_WRAPPING_LIBRARIES)


def _is_per_token(kind: type, home: str) -> bool:
    """Subclasses of `nn.Linear` hold quantised weights and adapters."""
    is_known = kind in _PER_TOKEN or issubclass(kind, nn.Linear)
    return is_known or kind.__module__ == home or kind.__module__.startswith(_PER_TOKEN_LIBRARIES)


def _why_hooked(module: Any) -> str:
    for hook in hooks_of(module):
        is_ours = hook is _before_base or hook is _before_head
        if not (is_ours or is_recorder(hook) or getattr(hook, "__module__", "").startswith(SHARDING)):
            return f"a hook on a {type(module).__name__} may read any position"
    return ""


def _why_patched(module: Any, unpatched: dict[type, Any] | None = None) -> str:
    reason = why_patched(module, unpatched)
    if reason and any(name in module.__dict__ for name in ACCELERATE_MARKS):
        reason = patched_method(type(module)) and reason
    return reason and f"a {type(module).__name__} {reason}"


def _is_unknown(model: Any) -> str:
    return f"{type(model).__name__} may read any position"


def _add_hook(model: nn.Module, hook: Callable[..., Any]) -> None:
    if hook not in hooks_of(model):
        model.register_forward_pre_hook(hook, with_kwargs=True)


def _is_stock(module: Any, config: Any) -> bool:
    return stock_class(module).__module__ == modeling_module(family_of(config))


def _encoder_of(base: Any) -> Any:
    """The encoder of a model that is exactly a family's base model, or None."""
    if not hasattr(base, "config") or not _is_stock(base, base.config):
        return None
    return children_of(base).get("encoder", children_of(base).get("transformer"))


def _why_not_first_only(module: Any, config: Any) -> str:
    """For a pooler, which is handed every position."""
    module = children_of(module).get("original_module", module)  # PEFT wraps a head that it trains.
    if not _is_stock(module, config):
        return _is_unknown(module)
    return _why_hooked(module) or _why_patched(module)


def _note(encoder: Any, name: str, finding: str) -> None:
    if getattr(encoder, name, finding) != finding:  # An encoder that is not fused has no such attribute.
        setattr(encoder, name, finding)


def _before_base(base: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    reason, pooler = _why_patched(base), children_of(base).get("pooler")
    if not reason and pooler is not None:
        reason = _why_not_first_only(pooler, base.config)
    _note(_encoder_of(base), "why_base_reads", reason)


def _before_head(head: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    base = head.base_model
    reads, reason = _examine(head, base)
    encoder = _encoder_of(base)
    # Heads that share an encoder may run at once, so the findings of the latest call cannot decide for them.
    if getattr(encoder, "reads", reads) not in ("base", reads):
        _note(encoder, "why_read", "heads that read different positions share it")
    _note(encoder, "reads", reads)
    _note(encoder, "why_head_reads", reason)
    if reads != "marked" or reason or torch.compiler.is_compiling() or not (args or keywords) or has_global_hooks():
        return None
    inputs = dict(zip(_parameter_names(stock_class(head)), args, strict=False))
    if len(inputs) < len(args) or inputs.keys() & keywords.keys():  # The forward will raise its own error.
        return None
    inputs |= keywords
    mask = _mark_positions(head, inputs)
    return ((), inputs | {"attention_mask": mask}) if type(mask) is PlannedMask else None


def _examine(head: Any, base: Any) -> tuple[Reads, str]:
    """What the stock head of this class reads, and why this one may read everything."""
    config, task = head.config, stock_class(head).__name__.partition("For")[2]
    if task not in _HEADS or not _is_stock(head, config):
        return "all", _is_unknown(head)
    reads, reason = _HEADS[task], _why_patched(head) or _why_hooked(base) or _why_patched(base)
    if reads == "marked":
        if getattr(config, "is_decoder", False):
            return "all", _is_unknown(head)
        reason = reason or _why_hooked(head)  # Besides the logits, a hook would see the arguments that we rewrite.
        for child in children_of(head).values():
            if child is not base and child is not None:
                reason = reason or why_tokens_may_mix(child, modeling_module(family_of(config)))
    elif task == "SequenceClassification" and family_of(config).endswith("roberta"):  # Its classifier is its pooler.
        reason = reason or _why_not_first_only(head.classifier, config)
    return reads, reason


@functools.cache
def _parameter_names(kind: Any) -> list[str]:
    parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _mark_positions(head: Any, inputs: dict[str, Any]) -> Any:
    """The mask of a head that has logits for each token, with the padded positions whose logits count.

    Those have a label, or hold a token other than the padding token. None where that cannot be told.
    """
    config = head.config
    real, tokens, labels = inputs.get("attention_mask"), inputs.get("input_ids"), inputs.get("labels")
    if attention_of(config) not in NAMES or not isinstance(real, Tensor) or real.dim() != 2:
        return None
    if labels is None and head.training:  # The loss is computed elsewhere, from labels that we do not see.
        return None
    marks = [] if labels is None else [labels != _IGNORED_LABEL]
    if tokens is not None and config.pad_token_id is not None:
        marks.append(tokens != config.pad_token_id)
    given = tokens if tokens is not None else inputs.get("inputs_embeds")
    if not marks or given is None or given.shape[:2] != real.shape or given.device != real.device:
        return None
    if not can_sync(real) or not all(can_sync(mark) and mark.shape == real.shape for mark in marks):
        return None
    read = functools.reduce(torch.logical_or, [mark.to(real.device) for mark in marks])
    if stock_class(head).__name__.endswith("PreTraining"):  # It has a pooler as well.
        read[:, :1] = True
    batch, length = real.shape
    return plan_mask(
        config=config,
        attention_mask=real.bool(),
        read=read,
        batch_size=batch,
        q_length=length,
        kv_length=length,
        mask_function=bidirectional_mask_function,
        allow_is_causal_skip=False,
        allow_is_bidirectional_skip=True,
        device=real.device,
    )
