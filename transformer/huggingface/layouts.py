"""The families that `fuse` knows, and where each keeps its weights. Strings are dotted paths from the module."""

from typing import Any, NamedTuple


class Mlp(NamedTuple):
    """after(out(inner(activation(up(x))))), or with a gate activation(gate(x)) * up(x)."""

    up: str
    activation: str
    out: str
    gate: str = ""  # the same as `up` where one Linear holds both, the gate first
    inner: str = ""  # dropouts: a module, or a rate on the module itself
    after: str = ""


class RmsNorm(NamedTuple):
    eps: str = "variance_epsilon"
    offset: float = 0.0  # added to the weight


class RelativeBias(NamedTuple):
    """Attention that computes one bias for all layers."""


class Attend(NamedTuple):
    module: str  # called as it is with a cache, or when its projections cannot be read
    qkv: tuple[str, ...]
    out: str  # inside `module`, or applied after it
    head_dim: str  # an attribute of `module`, which counts its heads from that and the projections' width
    inner: str  # a rate, or a dropout module whose rate alone is used
    memory: str = ""  # the module's keyword for what cross-attention reads
    mask: str = "attention_mask"
    flag: str = ""  # an attribute of the layer that is true just when this is cross-attention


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


class RelativeLayer(Layer):
    """Hands its attention biases from layer to layer."""


class Encoder(NamedTuple):
    """A loop over layers that know positions only through the mask, and so can run on packed tokens."""


Layout = Mlp | RmsNorm | RelativeBias | Layer | Encoder


def _self(module: str, projections: str, head_dim: str, inner: str, out: str = "") -> Attend:
    q, k, v, *own_out = (f"{module}.{name}" for name in projections.split())
    return Attend(module, (q, k, v), out or own_out[0], head_dim, f"{module}.{inner}")


def _cross(own: Attend, old: str, new: str, memory: str = "key_value_states") -> Attend:
    """The same attention with `new` for `old` in its paths, reading the encoder's result."""
    paths = (own.module, own.out, own.inner, own.flag, *own.qkv)
    module, out, inner, flag, *qkv = (path.replace(old, new, 1) for path in paths)
    return own._replace(module=module, qkv=tuple(qkv), out=out, inner=inner, flag=flag, memory=memory)


def _under(prefix: str, mlp: Mlp) -> Mlp:
    return Mlp(*(path and f"{prefix}.{path}" for path in mlp))


def _bert(name: str) -> dict[str, Layout]:
    own = _self("attention.self", "query key value", "attention_head_size", "dropout", "attention.output.dense")
    own = own._replace(flag="attention.is_cross_attention")
    cross = _cross(own, "attention", "crossattention", "encoder_hidden_states")
    mlp = Mlp("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense")
    steps = (
        Step(own, "attention.output.dropout", "attention.output.LayerNorm"),
        Step(cross, "crossattention.output.dropout", "crossattention.output.LayerNorm"),
        Step(mlp, "output.dropout", "output.LayerNorm"),
    )
    return {f"{name}Layer": Layer(steps, crosses_if="is_decoder"), f"{name}Encoder": Encoder()}


def _bart(name: str, norm_first: bool) -> dict[str, Layout]:
    own = _self("self_attn", "q_proj k_proj v_proj out_proj", "head_dim", "dropout")
    first = Step(own, "dropout", "self_attn_layer_norm")
    cross = Step(_cross(own, "self_attn", "encoder_attn"), "dropout", "encoder_attn_layer_norm")
    last = Step(Mlp("fc1", "activation_fn", "fc2", inner="activation_dropout"), "dropout", "final_layer_norm")
    return {
        f"{name}EncoderLayer": Layer((first, last), norm_first, clamps=True),
        f"{name}DecoderLayer": Layer((first, cross, last), norm_first),
    }


def _llama(name: str, norm: RmsNorm | None = None) -> dict[str, Layout]:
    return {f"{name}MLP": Mlp("up_proj", "act_fn", "down_proj", "gate_proj"), f"{name}RMSNorm": norm or RmsNorm()}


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
    return RelativeLayer(tuple(steps), norm_first=True)


# By (is a decoder, is gated).
T5_BLOCKS = {(d, g): _t5_block(d, _T5_GATED_MLP if g else _T5_MLP) for d in (False, True) for g in (False, True)}

# model_type -> class name -> layout. Attention and experts go through the registries and need no entry.
FAMILIES: dict[str, dict[str, Layout]] = {
    "bert": _bert("Bert"),
    "roberta": _bert("Roberta"),
    "xlm-roberta": _bert("XLMRoberta"),
    "distilbert": {"FFN": _DISTILBERT_MLP, "TransformerBlock": Layer(_DISTILBERT_STEPS), "Transformer": Encoder()},
    "modernbert": {"ModernBertMLP": Mlp("Wi", "act", "Wo", "Wi", inner="drop")},
    "gpt2": {"GPT2MLP": Mlp("c_fc", "act", "c_proj", after="dropout")},
    "llama": _llama("Llama"),
    "mistral": _llama("Mistral"),
    "qwen2": _llama("Qwen2"),
    "qwen3": _llama("Qwen3"),
    "gemma2": _llama("Gemma2", RmsNorm("eps", offset=1.0)),
    "mixtral": {"MixtralRMSNorm": RmsNorm()},
    "gpt_oss": {"GptOssRMSNorm": RmsNorm()},
    "bart": _bart("Bart", norm_first=False),
    "whisper": _bart("Whisper", norm_first=True),
    "vit": {"ViTMLP": _VIT_MLP, "ViTLayer": Layer(_VIT_STEPS, norm_first=True)},
    "t5": {
        "T5DenseActDense": _T5_MLP,
        "T5DenseGatedActDense": _T5_GATED_MLP,
        "T5LayerNorm": RmsNorm(),
        "T5Attention": RelativeBias(),
        "T5Block": T5_BLOCKS[False, False],
    },
}


def family_of(config: Any) -> str:
    """The class's `model_type`: a checkpoint of another family leaves its own on the instance."""
    return type(config).model_type


def modeling_module(family: str) -> str:
    folder = family.replace("-", "_")
    return f"transformers.models.{folder}.modeling_{folder}"
