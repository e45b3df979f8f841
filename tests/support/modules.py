"""Small stock models, and how a fused copy is held to them: by PyTorch's ordinary path in float64."""

import copy
import threading
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedformer as ff
from support.judge import DEVICE, assert_accurate, on_kernels

WIDTH, HEADS, HIDDEN = 32, 2, 64
_OPTIONS = {"dim_feedforward": HIDDEN, "dropout": 0.0, "activation": "gelu", "batch_first": True}


def shaken(module):
    """On the device, with no two layers alike and no bias at zero."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return module.to(DEVICE)


def encoder_layer(**options):
    return shaken(nn.TransformerEncoderLayer(WIDTH, HEADS, **_OPTIONS | options))


def decoder_layer(**options):
    return shaken(nn.TransformerDecoderLayer(WIDTH, HEADS, **_OPTIONS | options))


def encoder(layers=2, norm=False, **options):
    layer = encoder_layer(**options)
    nests = layer.self_attn.batch_first and layer.activation_relu_or_gelu and layer.linear1.bias is not None
    final = nn.LayerNorm(WIDTH) if norm else None
    return shaken(nn.TransformerEncoder(layer, layers, final, bool(nests and not layer.norm_first)))


def decoder(layers=2, norm=False, **options):
    return shaken(nn.TransformerDecoder(decoder_layer(**options), layers, nn.LayerNorm(WIDTH) if norm else None))


def transformer(**options):
    return shaken(nn.Transformer(WIDTH, HEADS, 1, 1, **_OPTIONS | options))


def right_padding(length, *lengths):
    return (torch.arange(length) >= torch.tensor(lengths)[:, None]).to(DEVICE)


def pattern(*rows):
    """Padding from rows such as "..xx.", where a dot is padded."""
    return torch.tensor([[token == "." for token in row] for row in rows], device=DEVICE)


def dropped_by_an_encoder(padding):
    """The padding [batch, length] without position 0 of the sequences that are padded on the left."""
    dropped = padding.clone()
    dropped[:, 0] = padding.all(1)
    return dropped


def future(queries, keys=None):
    return torch.ones(queries, keys or queries, dtype=torch.bool, device=DEVICE).triu(1)


def as_float(mask, value=-torch.inf):
    return torch.zeros(mask.shape, device=mask.device).masked_fill(mask, value)


def fused_copy(stock, **options):
    return ff.fuse(copy.deepcopy(stock), **options)


@contextmanager
def ordinary_path():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def _results(model, inputs, real, dtype, autocast):
    """Outputs and gradients by name. Inputs that are one object stay one object."""
    floats = {id(x): x for x in inputs.values() if torch.is_tensor(x) and x.is_floating_point()}
    floats = {key: x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) for key, x in floats.items()}
    inputs = {name: floats.get(id(x), x) for name, x in inputs.items()}
    with torch.autocast(DEVICE, autocast) if autocast else nullcontext():
        outputs = model(**inputs)
    outputs = [x for x in outputs if x is not None] if isinstance(outputs, tuple) else [outputs]
    results = {f"output {index}": x if real is None else x[real] for index, x in enumerate(outputs)}
    if outputs[0].requires_grad:
        leaves = dict(model.named_parameters()) | {name: x for name, x in inputs.items() if torch.is_tensor(x)}
        leaves = {f"gradient of {name}": x for name, x in leaves.items() if x.requires_grad}
        loss = sum((x.flatten() * torch.arange(x.numel(), device=DEVICE).cos()).sum() for x in results.values())
        results |= zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True)
    return outputs[0].detach(), results


def assert_like_stock(stock, fused=None, /, *, real=None, autocast=None, kernels=("attention",), **inputs):
    """Compare outputs at the positions `real`, and gradients if they are enabled. Returns the fused output.

    `kernels` names operations that must have run on the kernels. With None, PyTorch's operators are tested instead.
    """
    fused = fused_copy(stock) if fused is None else fused
    # On a GPU, the rounding of PyTorch's fused attention is not ours to judge.
    attention = sdpa_kernel(SDPBackend.MATH) if DEVICE == "cuda" else nullcontext()
    with ff.backend("torch") if kernels is None else on_kernels(), attention, ff.record_paths() as paths:
        out, results = _results(fused, inputs, real, None, autocast)
    assert {path.op for path in paths} >= set(("attention",) if kernels is None else kernels)
    with ordinary_path():
        _, textbook = _results(stock, inputs, real, None, autocast)
        _, exact = _results(copy.deepcopy(stock).double(), inputs, real, torch.float64, None)
    assert results.keys() == exact.keys()
    for label, result in results.items():
        assert_accurate(result, textbook[label], exact[label], factor=3, label=label)
    return out


def served_by_threads(model, inputs, calls):
    """Each input's results by its index, from a thread and a CUDA stream of its own."""
    outputs = {}

    def serve(index):
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            outputs[index] = [model(inputs[index]) for _ in range(calls)]

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(len(inputs))]
    torch.cuda.synchronize()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    return outputs
