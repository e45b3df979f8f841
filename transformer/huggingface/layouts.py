"""The layers that run whole, as one loop over their weights. Strings are dotted paths from the layer.

Each layout describes one class of transformers, and serves every family that holds a copy of that class's code.
Other layers keep their own forward: see `source.py`.
"""

import importlib
from typing import Any, NamedTuple

from fusedformer.huggingface.source import fingerprint
from fusedformer.kernels.runtime.compat import children_of
from fusedformer.traced.classes import stock_class
from fusedformer.traced.patterns import Mlp


class Attend(NamedTuple):
    module: str  # called as it is with a cache, or when its projections cannot be read
    qkv: tuple[str, ...]
    out: str  # inside `module`, or applied after it
    head_dim: str  # an attribute of `module`, which counts its heads from that and the projections' width
    inner: str  # a rate, or a dropout module whose rate alone is used
    memory: str = ""  # the module's keyword for what cross-attention reads
    mask: str = "attention_mask"
    flag: str = ""  # an attribute of the layer that is true just when this is cross-attention
    on_registry: bool = True  # whether `module` calls the attention callback


class Step(NamedTuple):
    """x + dropout(branch(x)), with a norm before the branch or after the sum."""

    branch: Attend | Mlp
    dropout: str
    norm: str


class Layer(NamedTuple):
    steps: tuple[Step, ...]
    norm_first: bool = False
    clamps: bool = False  # keeps a float16 result finite
    crosses_if: str = ""  # an attribute without which the layer skips its cross-attention


def _self(module: str, projections: str, head_dim: str, inner: str, out: str = "") -> Attend:
    q, k, v, *own_out = (f"{module}.{name}" for name in projections.split())
    return Attend(module, (q, k, v), out or own_out[0], head_dim, f"{module}.{inner}")


def _cross(own: Attend, old: str, new: str, memory: str = "key_value_states") -> Attend:
    """The same attention with `new` for `old` in its paths, reading the encoder's result."""
    paths = (own.module, own.out, own.inner, own.flag, *own.qkv)
    module, out, inner, flag, *qkv = (path.replace(old, new, 1) for path in paths)
    return own._replace(module=module, qkv=tuple(qkv), out=out, inner=inner, flag=flag, memory=memory)


def _under(prefix: str, mlp: Mlp) -> Mlp:
    paths: Any = {name: f"{prefix}.{path}" for name, path in mlp._asdict().items() if path and isinstance(path, str)}
    return mlp._replace(**paths)


def _bert() -> Layer:
    own = _self("attention.self", "query key value", "attention_head_size", "dropout", "attention.output.dense")
    own = own._replace(flag="attention.is_cross_attention")
    cross = _cross(own, "attention", "crossattention", "encoder_hidden_states")
    mlp = Mlp("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense")
    steps = (
        Step(own, "attention.output.dropout", "attention.output.LayerNorm"),
        Step(cross, "crossattention.output.dropout", "crossattention.output.LayerNorm"),
        Step(mlp, "output.dropout", "output.LayerNorm"),
    )
    return Layer(steps, crosses_if="is_decoder")


def _bart(name: str, norm_first: bool) -> dict[str, Layer]:
    own = _self("self_attn", "q_proj k_proj v_proj out_proj", "head_dim", "dropout")
    first = Step(own, "dropout", "self_attn_layer_norm")
    cross = Step(_cross(own, "self_attn", "encoder_attn"), "dropout", "encoder_attn_layer_norm")
    last = Step(Mlp("fc1", "activation_fn", "fc2", inner="activation_dropout"), "dropout", "final_layer_norm")
    return {
        f"{name}EncoderLayer": Layer((first, last), norm_first, clamps=True),
        f"{name}DecoderLayer": Layer((first, cross, last), norm_first),
    }


_DISTILBERT_MLP = Mlp("lin1", "activation", "lin2", after="dropout")
_DISTILBERT_STEPS = (
    Step(_self("attention", "q_lin k_lin v_lin out_lin", "attention_head_size", "dropout"), "", "sa_layer_norm"),
    Step(_under("ffn", _DISTILBERT_MLP), "ffn.dropout", "output_layer_norm"),
)

_VIT_MLP = Mlp("fc1", "activation_fn", "fc2")
_VIT_ATTENTION = _self("attention", "q_proj k_proj v_proj o_proj", "head_dim", "attention_dropout")
_VIT_STEPS = (
    Step(_VIT_ATTENTION, "dropout", "layernorm_before"),
    Step(_under("mlp", _VIT_MLP), "dropout", "layernorm_after"),
)

_T5_MLP = Mlp("wi", "act", "wo", inner="dropout")
_T5_GATED_MLP = Mlp("wi_1", "act", "wo", "wi_0", inner="dropout")


def _t5_block(is_decoder: bool, mlp: Mlp) -> Layer:
    own = _self("layer.0.SelfAttention", "q k v o", "key_value_proj_dim", "dropout")._replace(mask="mask")
    cross = [_cross(own, "0.SelfAttention", "1.EncDecAttention")] if is_decoder else []
    branches: list[Attend | Mlp] = [own, *cross, _under(f"layer.{1 + is_decoder}.DenseReluDense", mlp)]
    steps = (Step(branch, f"layer.{i}.dropout", f"layer.{i}.layer_norm") for i, branch in enumerate(branches))
    return Layer(tuple(steps), norm_first=True)


# By (is a decoder, is gated).
T5_BLOCKS = {(d, g): _t5_block(d, _T5_GATED_MLP if g else _T5_MLP) for d in (False, True) for g in (False, True)}

_MPNET_ATTENTION = _self("attention.attn", "q k v o", "attention_head_size", "dropout")._replace(on_registry=False)
_MPNET_STEPS = (Step(_MPNET_ATTENTION, "attention.dropout", "attention.LayerNorm"), _bert().steps[-1])

# For each way to call a layer: "family.Class" and its layout.
LAYERS = {
    "bert.BertLayer": _bert(),
    "distilbert.TransformerBlock": Layer(_DISTILBERT_STEPS),
    "vit.ViTLayer": Layer(_VIT_STEPS, norm_first=True),
    **_bart("bart.Bart", norm_first=False),
    **_bart("mbart.MBart", norm_first=True),
    **_bart("whisper.Whisper", norm_first=True),
}
T5_LAYERS = {"t5.T5Block": T5_BLOCKS[False, False]}
MPNET_LAYERS = {"mpnet.MPNetLayer": Layer(_MPNET_STEPS)}


def library_class(name: str) -> Any:
    family, _, kind = name.partition(".")
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), kind)


def is_copy(module: Any, name: str) -> bool:
    """Whether this module, with those of its family inside it, runs the same code as the class "family.Class"."""
    kind, original = type(module), library_class(name)
    if kind is original or fingerprint(kind) != fingerprint(original):
        return kind is original
    home = vars(importlib.import_module(original.__module__)).values()
    known = {fingerprint(x) for x in home if isinstance(x, type) and x.__module__ == original.__module__}
    parts = {stock_class(part) for part in module.modules()}
    return all(fingerprint(part) in known for part in parts if part.__module__ == kind.__module__)


def find_layout(module: Any, layouts: dict[str, Layer]) -> Layer | None:
    for name, layout in layouts.items():
        # Comparing the code imports the other family, so the names of the children are compared first.
        norms = [layout.steps[0].norm, layout.steps[-1].norm]
        if all(path.partition(".")[0] in children_of(module) for path in norms) and is_copy(module, name):
            return layout
    return None
