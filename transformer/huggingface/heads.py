"""Which padded positions a model reads of its last hidden states, and whether all its parts keep to that."""

import functools
import inspect
import sys
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusedformer.huggingface.compat import ACCELERATE_MARKS
from fusedformer.huggingface.source import parameter_names
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.layer.patches import patched_method, why_patched
from fusedformer.layer.plain import has_global_hooks, hooks_of
from fusedformer.traced.children import is_recorder
from fusedformer.traced.classes import SHARDING, stock_class

# What a model returns: hidden states; one result for each sample, from position 0 or from its last token; or logits
# for each token, for the next token, or for each token of a decoder.
Task = Literal["base", "first", "last", "tokens", "causal", "seq2seq"]
POOLED = ("first", "last")
Fields = dict[str, Any]  # keyword arguments of `Reads`

_HEADS: dict[str, Task] = {
    "ForSequenceClassification": "first",
    "ForMultipleChoice": "first",
    "ForNextSentencePrediction": "first",
    "ForTokenClassification": "tokens",
    "ForMaskedLM": "tokens",
    "ForPreTraining": "tokens",
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForConditionalGeneration": "seq2seq",
    "MTModel": "seq2seq",
}
_MEDIA = {"pixel_values", "pixel_values_images", "input_features", "input_values"}
_IGNORED_LABEL = -100
_WRAPPING_LIBRARIES = ("peft.", "torch.nn.parallel.", "torch._dynamo.", SHARDING)
_SENTENCE_PARTS = ("SentenceTransformer", "Transformer", "Pooling", "Dense", "Normalize")  # These go by the mask.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Sequential)
_ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Mish, nn.LeakyReLU, nn.Sigmoid)
_PER_TOKEN = (*_CONTAINERS, *_ACTIVATIONS, Conv1D, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity)
# Some other kinds of adapter average over all positions.
_ADAPTERS = ("peft.tuners.lora.", "peft.tuners.ia3.", "peft.tuners._buffer_dict", "peft.utils.")
_PER_TOKEN_LIBRARIES = ("transformers.activations", "transformers.integrations.", *_ADAPTERS)


def task_of(kind: Any, config: Any) -> Task | None:
    """None for a model that may read any position, such as one for question answering."""
    name, inputs = kind.__name__, set(parameter_names(kind))
    if "input_ids" not in inputs or inputs & _MEDIA:
        return None
    task = next((task for ending, task in _HEADS.items() if name.endswith(ending)), None)
    if task is None:
        return "base" if name.endswith("Model") and "For" not in name and "labels" not in inputs else None
    if (task == "seq2seq") != bool(config.is_encoder_decoder):
        return None
    if task == "first" and "pad_token_id" in inspect.unwrap(kind.forward).__code__.co_names:
        return "last"
    return task


def only_hands_over(module: nn.Module) -> bool:
    """Whether this module reads no padded position of what the model inside it returns."""
    kind = stock_class(module)
    if kind.__module__.startswith("sentence_transformers."):
        return all(_is_sentence_part(part) for part in (module, *module.children()) if not hasattr(part, "base_model"))
    return kind in (nn.ModuleList, nn.ModuleDict) or kind.__module__.startswith(_WRAPPING_LIBRARIES)


def _is_sentence_part(module: nn.Module) -> bool:
    return type(module).__module__.startswith("sentence_transformers.") and type(module).__name__ in _SENTENCE_PARTS


def why_padding_is_read(model: Any, task: Task) -> str:
    """Why a part of this model may need the usual [batch, length, width] with its padding, or ""."""
    if has_global_hooks():
        return "a global hook may read any position"
    home, classifier = stock_class(model).__module__, children_of(model).get("classifier")
    if (
        type(model).__name__.endswith("SequenceClassification")
        and classifier is not None
        and _pools_in_its_classifier(home)
    ):
        classifier = children_of(classifier).get("original_module", classifier)  # PEFT wraps a head that it trains.
        if stock_class(classifier).__module__ != home:
            return f"a {type(classifier).__name__} may read any position"
    modules: list[Any] = [model]
    unpatched: dict[type, Any] = {}
    for module in modules:  # The list grows by each one's children.
        kind, own = type(module), module.__dict__
        if isinstance(module, nn.Embedding) or kind.__name__.endswith(("Embedding", "Embeddings")):
            continue  # These run before the first layer, on the padded batch.
        if kind not in unpatched and not _is_per_token(stock_class(module), home):
            return f"a {kind.__name__} may mix tokens"
        if len(own.get("normalized_shape", ())) > 1 or own.get("chunk_size_feed_forward"):
            return f"a {kind.__name__} expects [batch, length, width]"
        sees_the_result = module is model and (task == "base" or task in POOLED)
        if reason := ("" if sees_the_result else _why_hooked(module)) or _why_patched(module, unpatched):
            return reason
        if "pooler" in (children := children_of(module)) and (reason := _why_not_a_pooler(children["pooler"], home)):
            return reason
        modules += [child for child in children.values() if child is not None]
    return ""


@functools.cache
def _pools_in_its_classifier(home: str) -> bool:
    """Whether the family's classifier picks position 0 itself, as RoBERTa's does, and so is given every position."""
    return any(name.endswith("ClassificationHead") for name in vars(sys.modules[home]))


def _why_not_a_pooler(pooler: Any, home: str) -> str:
    pooler = pooler if pooler is None else children_of(pooler).get("original_module", pooler)
    is_stock = pooler is None or stock_class(pooler).__module__ == home or type(pooler) is nn.Linear
    return "" if is_stock else f"a {type(pooler).__name__} may read any position"


def _is_per_token(kind: type, home: str) -> bool:
    """Subclasses of `nn.Linear` hold quantised weights and adapters."""
    is_linear = issubclass(kind, nn.Linear) and not kind.__module__.startswith("peft.")
    is_known = kind in _PER_TOKEN or is_linear or kind is nn.CrossEntropyLoss
    return is_known or kind.__module__ == home or kind.__module__.startswith(_PER_TOKEN_LIBRARIES)


def _why_hooked(module: Any) -> str:
    for hook in hooks_of(module):
        if not (is_recorder(hook) or getattr(hook, "__module__", "").startswith(SHARDING)):
            return f"a hook on a {type(module).__name__} may read any position"
    return ""


def _why_patched(module: Any, unpatched: dict[type, Any]) -> str:
    reason = why_patched(module, unpatched)
    if reason and any(name in module.__dict__ for name in ACCELERATE_MARKS):
        reason = patched_method(type(module)) and reason
    return reason and f"a {type(module).__name__} {reason}"


def find_reads(model: Any, task: Task, inputs: dict[str, Any]) -> Fields | None:
    """Which padded positions this call reads, or None if that cannot be told."""
    if task == "first":
        return {"first": True}
    prefix = "decoder_" if task == "seq2seq" else ""
    real, tokens, labels = inputs.get(f"{prefix}attention_mask"), inputs.get(f"{prefix}input_ids"), inputs.get("labels")
    pad = vars(model.config).get("pad_token_id")
    is_token = None if tokens is None or pad is None else tokens != pad
    if task == "seq2seq":
        return _reads_of_a_decoder(labels, is_token, has_mask=real is not None)
    if not isinstance(real, Tensor) or real.dim() != 2:
        return None
    if task != "causal" and is_token is not None and is_token.shape != real.shape:
        return None
    if task == "last":
        return _reads_of_the_last_token(real, is_token)
    labelled = [x != _IGNORED_LABEL for x in (labels, inputs.get("shift_labels")) if x is not None]
    if any(x.shape != real.shape for x in labelled):
        return None
    if task == "causal":
        return _reads_of_a_causal_head(real, labelled, inputs.get("logits_to_keep", 0))
    if labels is None and model.training:
        return None  # The loss is computed elsewhere, from labels that we do not see.
    marks = labelled if is_token is None else [*labelled, is_token]
    has_pooler = type(model).__name__.endswith("PreTraining")
    return {"first": has_pooler, "marks": _union(marks, real)} if marks else None


def _reads_of_a_decoder(labels: Tensor | None, is_token: Tensor | None, has_mask: bool) -> Fields | None:
    if labels is None:
        return {"predicting": True}
    labelled = labels != _IGNORED_LABEL
    if has_mask:
        return {"marks": labelled}
    fed = F.pad(labelled[:, :-1], (1, 0)) if is_token is None else is_token  # Labels are shifted into the inputs.
    return {"marks": labelled | fed.to(labelled.device), "ends_at_marks": True} if fed.shape == labels.shape else None


def _reads_of_the_last_token(real: Tensor, is_token: Tensor | None) -> Fields:
    """A decoder's classifier goes by the padding id, whatever the mask says."""
    positions = torch.arange(real.shape[1], device=real.device)
    last = positions[-1:] if is_token is None else (positions * is_token.to(real.device)).argmax(1, keepdim=True)
    return {"marks": (positions == last).expand(real.shape)}


def _reads_of_a_causal_head(real: Tensor, labelled: list[Tensor], logits_to_keep: Tensor | int) -> Fields:
    marks = [*labelled, *(F.pad(x[:, 1:], (0, 1)) for x in labelled)]  # Logits are held to the next position's label.
    if isinstance(logits_to_keep, Tensor) or logits_to_keep:
        kept = logits_to_keep.to(real.device) if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)
        positions = torch.arange(real.shape[1], device=real.device)
        marks.append(torch.isin(positions, positions[kept]).expand(real.shape))
    return {"marks": _union(marks, real)} if marks else {"predicting": True}


def _union(marks: list[Tensor], like: Tensor) -> Tensor:
    return functools.reduce(torch.logical_or, [mark.to(like.device) for mark in marks])
