"""Turns GPT-2 and Llama checkpoints into a `CausalLM`, and refuses those that it would get wrong."""

import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GPT2LMHeadModel, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from fusedformer.layer.patches import patched_function, why_patched
from fusedformer.layer.plain import hooks_of
from fusedformer.traced.children import is_recorder
from fusedformer.traced.classes import stock_class

from .config import Config

_ACTIVATIONS: dict[str, Any] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

# Buffers that older checkpoints saved, and that follow from the config: GPT-2's causal mask and Llama's frequencies.
_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")

_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "create_causal_mask")
_NOT_SETTINGS = ("training", "gradient_checkpointing", "name_or_path", "vocab_size")  # none changes a result

# Each of our modules and theirs that it is made of, joined along the output axis. {} is a layer's number.
_GPT2 = {
    "embedding": ["transformer.wte"],
    "decoder.positions.table": ["transformer.wpe"],
    "decoder.blocks.{}.attention_norm": ["transformer.h.{}.ln_1"],
    "decoder.blocks.{}.attention.qkv": ["transformer.h.{}.attn.c_attn"],
    "decoder.blocks.{}.attention.out": ["transformer.h.{}.attn.c_proj"],
    "decoder.blocks.{}.feed_forward_norm": ["transformer.h.{}.ln_2"],
    "decoder.blocks.{}.feed_forward.up": ["transformer.h.{}.mlp.c_fc"],
    "decoder.blocks.{}.feed_forward.out": ["transformer.h.{}.mlp.c_proj"],
    "decoder.norm": ["transformer.ln_f"],
    "head": ["lm_head"],
}
_LLAMA = {
    "embedding": ["model.embed_tokens"],
    "decoder.blocks.{}.attention_norm": ["model.layers.{}.input_layernorm"],
    "decoder.blocks.{}.attention.qkv": [f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
    "decoder.blocks.{}.attention.out": ["model.layers.{}.self_attn.o_proj"],
    "decoder.blocks.{}.feed_forward_norm": ["model.layers.{}.post_attention_layernorm"],
    "decoder.blocks.{}.feed_forward.up": ["model.layers.{}.mlp.up_proj"],
    "decoder.blocks.{}.feed_forward.gate": ["model.layers.{}.mlp.gate_proj"],
    "decoder.blocks.{}.feed_forward.out": ["model.layers.{}.mlp.down_proj"],
    "decoder.norm": ["model.norm"],
    "head": ["lm_head"],
}


def load(kind: type, name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
    _read_config(AutoConfig.from_pretrained(name_or_folder, **options))  # refuse before the weights are downloaded
    model, report = AutoModelForCausalLM.from_pretrained(name_or_folder, output_loading_info=True, **options)
    if absent := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(f"{name_or_folder} has no fitting weights for {absent}")
    if unexpected := sorted(key for key in report["unexpected_keys"] if not _DERIVED.fullmatch(key)):
        raise ValueError(f"{name_or_folder} has weights for which CausalLM has no place: {unexpected}")
    return convert(kind, model, copy=False)


def convert(kind: type, model: Any, copy: bool) -> Any:
    if not isinstance(model, GPT2LMHeadModel | LlamaForCausalLM):
        raise TypeError(f"model must be a GPT2LMHeadModel or a LlamaForCausalLM, got {type(model).__name__}")
    stops = model.generation_config.eos_token_id
    config = dataclasses.replace(
        _read_config(model.config),
        tie_embeddings=model.lm_head.weight is model.get_input_embeddings().weight,
        stop_tokens=(stops,) if isinstance(stops, int) else tuple(stops or ()),
    )
    weights = dict(_weights(model, config.num_layers, copy))
    if reason := _why_config_is_not_all(model):
        raise ValueError(f"CausalLM is built from the model's config, which does not say that {reason}")
    with torch.device("meta"):
        ours = kind(config)
    ours.load_state_dict(weights, assign=True)
    if config.tie_embeddings:
        ours.head.weight = ours.embedding.weight
    return ours.train(model.training)


def _why_config_is_not_all(model: Any) -> str:
    """How the model differs, apart from its weights, from a new one with the same config. Or ""."""
    kind = GPT2LMHeadModel if isinstance(model, GPT2LMHeadModel) else LlamaForCausalLM
    if name := patched_function(sys.modules[kind.__module__], *_FUNCTIONS):
        return f"{name} is patched"
    with torch.device("meta"):
        new = dict(kind(deepcopy(model.config)).named_modules())
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in new | modules:
        if reason := _difference(modules.get(name), new.get(name)):
            return f"{name or 'the model'} {reason}"
    return ""


def _difference(module: Any, new: Any) -> str:
    if module is None or new is None:
        return "was removed" if module is None else "was added"
    if stock_class(module) is not type(new):
        return f"is a {type(module).__name__}"
    if not all(map(is_recorder, hooks_of(module))):
        return "has hooks"
    for name, value in vars(new).items():
        is_setting = isinstance(value, int | float | str | tuple | None) and not name.startswith("_")
        if is_setting and name not in _NOT_SETTINGS and getattr(module, name, value) != value:
            return f"has {name}={getattr(module, name)!r}"
    if isinstance(new, LlamaRotaryEmbedding):
        found = module.inv_freq.cpu()  # `model.half()` rounds these too.
        expected = LlamaRotaryEmbedding(new.config).inv_freq.cpu()
        if found.shape != expected.shape or not torch.allclose(found.float(), expected, rtol=2**-7, atol=1e-7):
            return "has other frequencies"
    return why_patched(module)


def _weights(model: nn.Module, layers: int, copy: bool) -> Iterator[tuple[str, Tensor]]:
    theirs, is_gpt2 = model.state_dict(), isinstance(model, GPT2LMHeadModel)
    for name, sources in (_GPT2 if is_gpt2 else _LLAMA).items():
        for layer in range(layers if "{}" in name else 1):
            for kind in ("weight", "bias"):
                keys = [f"{source.format(layer)}.{kind}" for source in sources]
                if parts := [theirs.pop(key) for key in keys if key in theirs]:
                    tensor = torch.cat(parts) if copy or len(parts) > 1 else parts[0]
                    transposed = is_gpt2 and "{}" in name and tensor.dim() == 2  # its Conv1D holds [in, out]
                    yield f"{name.format(layer)}.{kind}", tensor.T.contiguous() if transposed else tensor
    if theirs:
        raise ValueError(f"CausalLM has no place for {sorted(theirs)[:3]}; merge any adapters first")


def _require(theirs: Any, **supported: tuple[Any, ...]) -> None:
    """The first supported value is also the one that an absent setting means."""
    for name, values in supported.items():
        value = theirs.get(name, values[0]) if isinstance(theirs, dict) else getattr(theirs, name, values[0])
        if value not in values:
            raise ValueError(f"CausalLM cannot load {name}={value!r}; it supports {list(values)}")


def _read_config(theirs: Any) -> Config:
    readers: dict[str, Callable[[Any], Config]] = {"gpt2": _gpt2_config, "llama": _llama_config}
    _require(theirs, model_type=tuple(readers), quantization_config=(None,), is_causal=(True,))
    # The first gives layers settings of their own. The others make the cache forget tokens, in any family.
    _require(theirs, is_heterogeneous=(False,), sliding_window=(None,), attention_chunk_size=(None,))
    return readers[theirs.model_type](theirs)


def _gpt2_config(theirs: Any) -> Config:
    _require(
        theirs,
        activation_function=tuple(_ACTIVATIONS),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    return Config(
        theirs.vocab_size,
        theirs.n_embd,
        theirs.n_head,
        theirs.n_layer,
        theirs.n_inner or 4 * theirs.n_embd,
        norm_eps=theirs.layer_norm_epsilon,
        activation=_ACTIVATIONS[theirs.activation_function],
        positions="learned",
        max_length=theirs.n_positions,
        dropout=theirs.resid_pdrop,
        embedding_dropout=theirs.embd_pdrop,
        attention_dropout=theirs.attn_pdrop,
    )


def _llama_config(theirs: Any) -> Config:
    _require(theirs, hidden_act=tuple(_ACTIVATIONS), mlp_bias=(theirs.attention_bias,))
    # The other kinds scale the scores, or change their frequencies with the length.
    _require(theirs.rope_parameters, rope_type=("default", "linear", "llama3"), partial_rotary_factor=(1.0,))
    return Config(
        theirs.vocab_size,
        theirs.hidden_size,
        theirs.num_attention_heads,
        theirs.num_hidden_layers,
        theirs.intermediate_size,
        num_kv_heads=theirs.num_key_value_heads,
        head_dim=theirs.head_dim,
        norm="rms",
        norm_eps=theirs.rms_norm_eps,
        activation=_ACTIVATIONS[theirs.hidden_act],
        gated=True,
        bias=theirs.attention_bias,
        positions="rotary",
        rope_frequencies=tuple(LlamaRotaryEmbedding(theirs).inv_freq.tolist()),
        max_length=theirs.max_position_embeddings,
        attention_dropout=theirs.attention_dropout or 0.0,
    )
