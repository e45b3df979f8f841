"""A checkpointed call gives the gradients of the same call without a checkpoint."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedformer as ff
from support.judge import DEVICE, on_kernels, randn

aten = torch.ops.aten


def layer():
    return ff.nn.TransformerEncoderLayer(32, 2, 48, 0.25, batch_first=True, device=DEVICE, dtype=torch.float16)


def gradients(model, x, call, forward="triton", backward="triton"):
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    with ff.backend(forward):
        loss = call(model, x).float().sin().sum()
    with ff.backend(backward):
        loss.backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


def directly(model, x):
    return model(x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [("triton", "torch"), ("torch", "triton")])
def test_the_forward_is_repeated_on_the_backend_that_it_first_ran_on(forward, backward, reentrant):
    model, x = layer(), randn(2, 5, 32, dtype=torch.float16)
    with ff.record_paths() as paths:
        found = gradients(model, x, functools.partial(checkpoint, use_reentrant=reentrant), forward, backward)
    assert {path.backend for path in paths} == {forward}
    torch.testing.assert_close(found, gradients(model, x, directly, forward, forward), rtol=0, atol=0)


POLICIES = {
    "nothing": lambda op: False,
    "products": lambda op: op in (aten.mm.default, aten.addmm.default),
    "attention": lambda op: op is torch.ops.fusedformer.attention_forward.default,
    "everything": lambda op: True,
}


@pytest.mark.parametrize("saves", POLICIES)
def test_a_policy_chooses_what_is_saved(saves):
    model, x, saved = layer(), randn(2, 5, 32, dtype=torch.float16), []

    def policy(context, op, *args, **kwargs):
        if not POLICIES[saves](op):
            return CheckpointPolicy.PREFER_RECOMPUTE
        saved.append(op)
        return CheckpointPolicy.MUST_SAVE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with on_kernels() as launches:
        found = gradients(model, x, functools.partial(checkpoint, use_reentrant=False, context_fn=contexts))
    torch.testing.assert_close(found, gradients(model, x, directly), rtol=0, atol=0)
    assert bool(saved) == (saves != "nothing")
    forwards = [launch.name for launch in launches].count("attention_fwd")
    assert forwards == (1 if saves in ("attention", "everything") else 2)
