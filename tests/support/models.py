"""Small `ff.models`, and the same models in textbook PyTorch: one sequence at a time, from the `state_dict`."""

import math
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from fusedformer.models import Config
from support.judge import DEVICE, on_kernels
from support.modules import shaken

VOCAB = 40
VARIANTS = {
    "2017": {"norm_first": False, "activation": "relu"},
    "gpt2": {"positions": "learned", "activation": "gelu_tanh"},
    "llama": {"positions": "rotary", "norm": "rms", "gated": True, "activation": "silu", "bias": False}
    | {"num_kv_heads": 1},
    "alibi-window": {"positions": "alibi", "window": 3, "num_heads": 3, "head_dim": 16},
    "experts": {"positions": "rotary", "num_experts": 4, "gated": True, "activation": "silu"},
}


def config(variant="llama", **changes):
    sizes = {"vocab_size": VOCAB, "d_model": 32, "num_heads": 2, "num_layers": 2, "d_ff": 64, "max_length": 200}
    return Config(**sizes | {"tie_embeddings": False} | VARIANTS[variant] | changes)


def small(kind, variant="llama", **changes):
    return shaken(kind(config(variant, **changes))).eval()


def ids(*shape):
    return torch.randint(VOCAB, shape).to(DEVICE)


@contextmanager
def on_kernels_unsplit():
    """`on_kernels`, skipping the slow split of float32 operands in the interpreter, whose TF32 is exact."""
    matmul = torch.backends.cuda.matmul
    previous = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if DEVICE == "cpu" else previous
    try:
        with on_kernels("attention_fwd", "hidden_forward"):
            yield
    finally:
        matmul.fp32_precision = previous


class Textbook:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        if self.config.norm == "layer":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt()
        return x * self.weights[f"{name}.weight"] + self.weights.get(f"{name}.bias", 0)

    def angles(self, x, width):
        steps = torch.arange(0, width, 2, device=x.device, dtype=x.dtype)
        return torch.arange(x.shape[-2], device=x.device)[:, None] / 10_000 ** (steps / width)

    def rotate(self, x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * self.angles(x, x.shape[-1]))
        return torch.cat([turned.real, turned.imag], -1)

    def attention(self, name, x, memory, causal):
        config, heads = self.config, self.config.num_heads
        dim, kv_heads = config.head_dim or config.d_model // heads, config.num_kv_heads or heads
        if memory is None:
            parts = self.linear(f"{name}.qkv", x).split([heads * dim, kv_heads * dim, kv_heads * dim], -1)
        else:
            parts = self.linear(f"{name}.q", x), *self.linear(f"{name}.kv", memory).chunk(2, -1)
        q, k, v = (part.unflatten(1, (-1, dim)).transpose(0, 1) for part in parts)
        k, v = (part.repeat_interleave(heads // kv_heads, 0) for part in (k, v))
        if memory is None and config.positions == "rotary":
            q, k = self.rotate(q), self.rotate(k)
        scores = q @ k.mT / math.sqrt(dim)
        if f"{name}.decay.weight" in self.weights:
            return self.linear(f"{name}.out", self.gated(name, x, scores, v, causal).transpose(0, 1).flatten(1))
        if memory is None:
            ahead = torch.arange(len(x), device=x.device) - torch.arange(len(x), device=x.device)[:, None]
            if config.positions == "alibi":
                scores = scores - x.new_tensor([1 / 16, 1 / 256, 1 / 4])[:, None, None] * ahead.abs()  # for 3 heads
            hidden = (causal & (ahead > 0)) | (ahead.abs() >= (config.window or len(x)))
            scores = scores.masked_fill(hidden, -math.inf)
        return self.linear(f"{name}.out", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))

    def gated(self, name, x, scores, v, causal):
        """Linear attention in its quadratic form."""
        log_decay = F.logsigmoid(self.linear(f"{name}.decay", x)).T
        if self.config.positions == "alibi":
            log_decay = log_decay - x.new_tensor([1 / 16, 1 / 256, 1 / 4])[:, None]
        sums = log_decay.cumsum(1)
        scores = scores * (-(sums[:, :, None] - sums[:, None]).abs()).exp()
        out = (scores.tril() if causal else scores) @ v
        return out / (out.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def feed_forward(self, name, x):
        config, weights = self.config, self.weights
        act = getattr(F, config.activation, lambda x: F.gelu(x, approximate="tanh"))
        if config.num_experts is None:
            up = self.linear(f"{name}.up", x)
            return self.linear(f"{name}.out", act(self.linear(f"{name}.gate", x)) * up if config.gated else act(up))
        scores = self.linear(f"{name}.router", x)
        least = scores.topk(config.experts_per_token).values[:, -1:]
        shares = scores.masked_fill(scores < least, -math.inf).softmax(-1)
        every = (act(x @ weights[f"{name}.gate"].mT) * (x @ weights[f"{name}.up"].mT)) @ weights[f"{name}.out"].mT
        return torch.einsum("te,etd->td", shares, every)

    def residual(self, name, x, branch, *others):
        if self.config.norm_first:
            return x + branch(name, self.norm(f"{name}_norm", x), *others)
        return self.norm(f"{name}_norm", x + branch(name, x, *others))

    def stack(self, name, x, memory=None):
        config = self.config
        if not x.is_floating_point():
            both = "encoder.blocks.0.attention.out.weight" in self.weights and "head.weight" in self.weights
            scale = math.sqrt(config.d_model) if both or config.positions == "sinusoidal" else 1
            x = self.weights["embedding.weight"][x] * scale
        if config.positions == "learned":
            x = x + self.weights[f"{name}.positions.table.weight"][: len(x)]
        if config.positions == "sinusoidal":
            waves, angles = torch.zeros_like(x), self.angles(x, config.d_model)
            waves[:, 0::2], waves[:, 1::2] = angles.sin(), angles.cos()
            x = x + waves
        for layer in range(config.num_layers):
            block = f"{name}.blocks.{layer}"
            x = self.residual(f"{block}.attention", x, self.attention, None, name == "decoder")
            if memory is not None:
                x = self.residual(f"{block}.cross_attention", x, self.attention, memory, False)
            x = self.residual(f"{block}.feed_forward", x, self.feed_forward)
        return self.norm(f"{name}.norm", x) if config.norm_first else x

    def __call__(self, *sequences):
        """An encoder's hidden states for (tokens); logits for a decoder's (tokens) or for (source, target)."""
        if "head.weight" not in self.weights:
            return self.stack("encoder", *sequences)
        memory = self.stack("encoder", sequences[0]) if len(sequences) == 2 else None
        return self.linear("head", self.stack("decoder", sequences[-1], memory))


@torch.no_grad()
def greedy(model, prompt, count, source=None):
    """Uncached: the textbook model reads the whole sequence again for each token."""
    textbook, tokens = Textbook(model.config, model.state_dict()), [int(token) for token in prompt]
    for _ in range(count):
        inputs = [tokens] if source is None else [source, tokens]
        tokens.append(int(textbook(*(torch.as_tensor(x, device=DEVICE) for x in inputs))[-1].argmax()))
    return tokens
