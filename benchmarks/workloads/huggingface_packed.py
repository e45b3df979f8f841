"""Stock Hugging Face models as peers: with another attention, with compiled layers, and on packed tokens."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusedformer.benchmarks import compat
from fusedformer.benchmarks.workloads.operators import cudnn_attention, varlen_attention
from fusedformer.benchmarks.workloads.packing import Packing
from fusedformer.benchmarks.workloads.work import compiled, twin, varying
from fusedformer.kernels.runtime.compat import tree_map_only

LAYERS = ("BertEmbeddings", "BertLayer", "T5Block", "ModernBertEncoderLayer", "Qwen3DecoderLayer", "LlamaDecoderLayer")
PACKED_ATTENTION = {"varlen": "benchmark_packed_varlen", "cudnn": "benchmark_packed_cudnn"}


def _attention(
    cudnn: bool, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, dropout: float = 0.0, **keywords: Any
) -> tuple[Tensor, None]:
    """For transformers' registry, on [1, heads, tokens, dim]. cuDNN has no window, so those layers take flash."""
    starts, longest, window = keywords["cu_seq_lens_q"], keywords["max_length_q"], keywords.get("sliding_window")
    sides = {"window_size_left": window - 1, "window_size_right": window - 1} if window else {}
    attend: Any = cudnn_attention if cudnn and not window else varlen_attention
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, starts, starts, (longest, longest), dropout, module.is_causal, **sides)[None], None


def attending_with(attention: str, model: Any) -> Any:
    """A twin with one of transformers' attentions, or one of PACKED_ATTENTION."""
    from transformers import AttentionInterface

    if name := PACKED_ATTENTION.get(attention):
        AttentionInterface.register(name, functools.partial(_attention, attention == "cudnn"))
    model = twin(model)
    for module in model.modules():  # T5's stacks have configurations of their own.
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation(name or attention)
    return model


# Recomputing this operator would save a generator's state, which a CUDA graph cannot do. So its result is kept.
_KEEP_ATTENTION = functools.partial(create_selective_checkpoint_contexts, [compat.flash_attention.default])


def _checkpointed(layer: Any, *args: Any, **keywords: Any) -> Any:
    return checkpoint(type(layer).forward, layer, *args, use_reentrant=False, context_fn=_KEEP_ATTENTION, **keywords)


def compiled_twin(model: Any, packed: str = "") -> Any:
    """A twin whose layers are compiled. With a key of PACKED_ATTENTION, it takes one row of any number of tokens."""

    def call(forward: Any, layer: Any, *args: Any, **keywords: Any) -> Any:
        if packed:
            tree_map_only(Tensor, lambda x: varying(x, 1) if x.dim() > 1 else x, (args, keywords))
        return compiled(forward, whole=packed != "cudnn")(layer, *args, **keywords)

    compat.compile_checkpoints()
    model = attending_with(packed, model) if packed else twin(model)
    for module in model.modules():
        if type(module).__name__ in LAYERS:
            # Inside the compiled code, a checkpoint recomputes only what the backward reads.
            forward = _checkpointed if getattr(module, "gradient_checkpointing", False) else type(module).forward
            module.forward, module.gradient_checkpointing = functools.partial(call, forward, module), False
    return model


def run_packed(model: Any, name: str, padded: Tensor, packing: Packing) -> Tensor:
    """`name` is the argument that takes the packed row: "input_ids" or "inputs_embeds"."""
    row = {name: packing.pack(padded)[None], "position_ids": (packing.places % packing.length)[None]}
    out = model(**row, cu_seq_lens_q=packing.starts, max_length_q=packing.length)
    return packing.unpack(out.last_hidden_state[0])


def _t5_block(block: Any, x: Tensor, own: Packing, bias: Tensor, memory: Tensor | None, source: Packing) -> Tensor:
    """No packed operator takes both a trainable bias and dropout, so self-attention alone runs padded."""
    layer, attention = block.layer[0], block.layer[0].SelfAttention
    p, heads, normed = attention.dropout if block.training else 0.0, (attention.n_heads, -1), layer.layer_norm(x)
    q, k, v = (own.unpack(linear(normed)) for linear in (attention.q, attention.k, attention.v))
    q, k, v = (t.unflatten(2, heads).transpose(1, 2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, bias, p, scale=1.0).transpose(1, 2).flatten(2)
    x = x + layer.dropout(attention.o(own.pack(out)))
    if memory is not None:
        layer, attention = block.layer[1], block.layer[1].EncDecAttention
        parts = attention.q(layer.layer_norm(x)), attention.k(memory), attention.v(memory)
        q, k, v = (t.unflatten(1, heads) for t in parts)
        out = varlen_attention(q, k, v, own.starts, source.starts, (own.length, source.length), p, scale=1.0)
        x = x + layer.dropout(attention.o(out.flatten(1)))
    return block.layer[-1](x)


def run_packed_t5(
    model: Any, dtype: torch.dtype, sequences: list[Tensor], keep: Tensor, packings: list[Packing]
) -> Tensor:
    """`keep` is the source's mask. Causality alone hides the target's padding, which is on the right."""
    length, memory = packings[1].length, None
    visible = [keep.bool()[:, None, None], keep.new_ones(length, length, dtype=torch.bool).tril()]
    for stack, padded, own, shown in zip((model.encoder, model.decoder), sequences, packings, visible, strict=True):
        bias = stack.block[0].layer[0].SelfAttention.compute_bias(own.length, own.length)
        bias = torch.where(shown, bias.to(dtype).contiguous(), -torch.inf)
        x = stack.dropout(own.pack(padded))
        for block in stack.block:
            x = compiled(_t5_block)(block, varying(x), own, bias, memory, packings[0])
        x = memory = varying(stack.dropout(stack.final_layer_norm(x)))
    return packings[1].unpack(x)
