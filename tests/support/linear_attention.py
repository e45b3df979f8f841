"""Linear attention as its plain recurrence, and inputs for it."""

import itertools

import torch
import torch.nn.functional as F

from support.judge import DEVICE, randn


def _sequence(q, k, v, decay, state, causal):
    """One token at a time, on [batch, heads, length, dim], in the dtype of its inputs."""
    tokens = list(zip(q.unbind(2), k.unbind(2), v.unbind(2), decay.unbind(2), strict=True))
    outs, later = [], torch.zeros_like(state)
    for query, key, value, kept in tokens:
        state = kept[..., None, None] * state + key[..., :, None] * value[..., None, :]
        outs.append(query[..., None, :] @ state)
    for t, (query, key, value, kept) in [] if causal else reversed(list(enumerate(tokens))):
        outs[t] = outs[t] + query[..., None, :] @ later
        later = kept[..., None, None] * (later + key[..., :, None] * value[..., None, :])
    return torch.cat(outs, 2) if outs else v, state


def recurrence(
    q, k, v, causal=True, log_decay=None, scale=None, normalize=False, cu_seqlens=None, state=None, return_state=False
):
    batch, heads, length, dim = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    v = F.pad(v, (0, 1), value=1.0) if normalize else v
    decay = (q.new_ones(()) if log_decay is None else log_decay.exp().to(q.dtype)).expand(batch, heads, length)
    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    state = q.new_zeros(batch * (len(bounds) - 1), heads, dim, v.shape[3]) if state is None else state.to(q.dtype)
    tensors = q * (dim**-0.5 if scale is None else scale), k, v, decay
    documents = zip(itertools.pairwise(bounds), state.split(batch), strict=True)
    results = [_sequence(*(x[:, :, a:b] for x in tensors), start, causal) for (a, b), start in documents]
    out, final = torch.cat([out for out, _ in results], 2), torch.cat([final for _, final in results])
    out = out[..., :-1] / torch.where(out[..., -1:] == 0, torch.inf, out[..., -1:] + 1e-10) if normalize else out
    out = F.pad(out, (0, 0, 0, length - bounds[-1]))
    return (out, final.to(torch.promote_types(q.dtype, torch.float32))) if return_state else out


def inputs(
    length=150, dtype=torch.float32, batch=1, heads=(2, 2), dims=(16, 16), decay=0.1, state=False, cu=None, **options
):
    """Arguments that all need gradients, laid out as a projection leaves them. `decay` is the log decay's size."""
    shapes = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    q, k, v = (randn(batch, length, *shape, dtype=dtype).transpose(1, 2) for shape in shapes)
    normalize = options.get("normalize", False)
    tensors = {"q": F.softplus(q) if normalize else q, "k": F.softplus(k) if normalize else k, "v": v}
    if decay:
        tensors["log_decay"] = -decay * randn(batch, length, heads[0]).abs().transpose(1, 2)
    if state:
        tensors["state"] = randn(batch if cu is None else len(cu) - 1, heads[0], dims[0], dims[1] + normalize).abs()
        options.setdefault("return_state", True)
    if cu is not None:
        options["cu_seqlens"] = torch.tensor(cu, device=DEVICE)
    return {name: x.requires_grad_() for name, x in tensors.items()} | options


def with_gradients(function, arguments, dtype=None):
    """The results and the gradients by name, from the same upstream gradients on every call."""
    floats = {name: x for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()}
    floats = {name: x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad) for name, x in floats.items()}
    results = function(**arguments | floats)
    results = dict(zip(("out", "final"), results if isinstance(results, tuple) else [results], strict=False))
    if leaves := {name: x for name, x in floats.items() if x.requires_grad}:
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results.values()]
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), upstream)
        results |= zip(leaves, gradients, strict=True)
    return results
