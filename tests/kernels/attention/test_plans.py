"""A plan follows the tensors that it was made from."""

import pytest
import torch

import fusedformer as ff
from support.attention import qkv, textbook
from support.judge import DEVICE, on_kernels

CHANGES = {
    "in place": lambda x: x.copy_(x.T.clone()),
    "through a view": lambda x: x[:, 64:].copy_(x[-1:, :6]),
    "another layout": lambda x: setattr(x, "data", x.data.T),
    "other memory": lambda x: setattr(x, "data", x.T.contiguous()),
}


def causal(additive):
    keep = torch.ones(70, 70, dtype=torch.bool, device=DEVICE).tril()
    return torch.where(keep, 0.0, -torch.inf) if additive else keep


def described(tensor):
    return (ff.Mask(), tensor) if tensor.is_floating_point() else (ff.Mask(keep=tensor), None)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_tensor_is_planned_again_once(change, additive):
    inputs, tensor = qkv(heads=1, dtype=torch.float32, grad=False), causal(additive)
    mask, bias = described(tensor)
    plan = mask.plan(70, 70, bias=bias)
    CHANGES[change](tensor)
    with on_kernels() as first:
        ff.attention(**inputs, mask=plan)
    with on_kernels() as second:
        found = ff.attention(**inputs, mask=plan)
    torch.testing.assert_close(found, textbook(**inputs, mask=mask, bias=bias))
    assert len(second) < len(first)


def test_a_bias_that_an_optimizer_changes_through_data():
    inputs, bias = qkv(heads=1, dtype=torch.float32, grad=False), causal(additive=True).requires_grad_()
    with torch.no_grad(), on_kernels():
        plan = ff.Mask().plan(70, 70, bias=bias)
        bias.data.zero_()
        torch.testing.assert_close(ff.attention(**inputs, mask=plan), textbook(**inputs))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@torch.inference_mode()
def test_a_tensor_whose_changes_pytorch_does_not_count_is_copied(backend):
    inputs, keep = qkv(heads=1, dtype=torch.float32, grad=False), causal(additive=False)
    with ff.backend(backend):
        plan = ff.Mask(keep=keep).plan(70, 70)
        keep.fill_(True)
        torch.testing.assert_close(ff.attention(**inputs, mask=plan), textbook(**inputs, mask=ff.Mask(causal=True)))
