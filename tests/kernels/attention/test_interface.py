"""Layouts, sizes, errors, paths and compilation."""

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.runtime.launch import record_launches
from support.attention import check_attention, ints, qkv, textbook
from support.judge import DEVICE, on_kernels, randn

LAYOUTS = {
    "storage offset 1": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "dim outermost": lambda x: x.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0),
    "sequence first": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "slice of a wider tensor": lambda x: torch.cat([x, x, x], dim=3)[..., 32:64],
}


def forward_and_backward(inputs, upstream, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    with on_kernels("attention_dkv"):
        out = ff.attention(*leaves, **options)
        return out, *torch.autograd.grad(out, leaves, upstream)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_equal_contiguous_inputs(name):
    tensors = [randn(2, 2, 40, 32, dtype=torch.float16) for _ in range(4)]
    *inputs, upstream = map(LAYOUTS[name], tensors)
    results = forward_and_backward(inputs, upstream)
    assert all(map(torch.equal, results, forward_and_backward(tensors[:3], tensors[3])))


def test_expanded_keys_and_odd_strides_on_unit_axes():
    inputs = qkv(2, 1, 40, grad=False)
    q = inputs["q"].as_strided((2, 1, 40, 32), (1280, 7, 32, 1))
    check_attention(q=q.requires_grad_(), k=inputs["k"][:1].expand(2, -1, -1, -1), v=inputs["v"])


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_merging_heads_needs_no_copy(order):
    x = randn(2, 2, 40, 32).permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())
    with on_kernels():
        assert ff.attention(x, x, x).permute(order).is_contiguous()


@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_32_bits(axis):
    shape, strides = [1, 1, 1, 32], [32, 32, 32, 1]
    shape[axis], strides[axis] = 3, 2**30
    buffer = torch.empty(2**31 + 256, dtype=torch.float16, device=DEVICE)  # untouched but for the views
    *inputs, upstream = (buffer.as_strided(shape, strides, 32 * index).normal_() for index in range(4))
    bias = buffer.as_strided((*shape[:3], shape[2]), strides, 128).normal_()
    expected = forward_and_backward([x.contiguous() for x in inputs], upstream.contiguous(), bias=bias.contiguous())
    assert all(map(torch.equal, forward_and_backward(inputs, upstream, bias=bias), expected))


@pytest.mark.parametrize("name", "qkv")
def test_frozen_inputs_cost_nothing(name):
    inputs = qkv(1, 1, 40, grad=False)
    inputs[name].requires_grad_()
    with record_launches() as launches:
        check_attention(**inputs)
    assert ("attention_dkv" in {launch.name for launch in launches}) == (name != "q")


@pytest.mark.parametrize("sizes", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_inputs(sizes):
    inputs = qkv(*sizes)
    with ff.backend("triton"):
        out = ff.attention(**inputs, mask=ff.Mask(causal=True))
    assert out.shape == inputs["q"].shape and not out.any()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), list(inputs.values())))


def test_changing_the_mask_before_the_backward_is_an_error():
    lengths = ints(5)
    out = ff.attention(**qkv(1, 1, 8), mask=ff.Mask(key_lengths=lengths))
    lengths += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


ERRORS = {
    "q must be \\[batch": lambda: {"q": randn(2, 8, 32)},
    "k must be torch.float16": lambda: {"k": randn(2, 2, 8, 32)},
    "k must be on": lambda: {"k": torch.empty(2, 2, 8, 32, dtype=torch.float16, device="meta")},
    "v must have shape": lambda: {"v": randn(2, 2, 9, 32, dtype=torch.float16)},
    "3 heads must be a multiple": lambda: {"q": randn(2, 3, 8, 32, dtype=torch.float16)},
    "q must be a floating": lambda: {"q": ints(1)},
    "dropout_p must be between": lambda: {"dropout_p": 1.5},
    "softcap must be positive": lambda: {"softcap": 0},
    "sinks must have shape": lambda: {"sinks": randn(3)},
    "bias must broadcast": lambda: {"bias": randn(3, 8, 8)},
    "wrap a tensor": lambda: {"mask": randn(8, 8) > 0},
    "keep must be a bool": lambda: {"mask": ff.Mask(keep=randn(8, 8))},
    "keep must broadcast": lambda: {"mask": ff.Mask(keep=randn(8, 7) > 0)},
    "window must be": lambda: {"mask": ff.Mask(window=(-1, 0))},
    "key_lengths must have shape": lambda: {"mask": ff.Mask(key_lengths=ints(3))},
    "key_lengths must be an int": lambda: {"mask": ff.Mask(key_lengths=randn(2))},
    "batch of one": lambda: {"mask": ff.Mask(cu_seqlens=ints(0, 8))},
    "never decrease": lambda: {"mask": ff.Mask(cu_seqlens=torch.tensor([0, 5, 3]))},
    "past the length": lambda: {"mask": ff.Mask(cu_seqlens=torch.tensor([0, 9]))},
    "planned for lengths": lambda: {"mask": ff.Mask().plan(8, 9)},
    "lengths are limited": lambda: {"mask": ff.Mask().plan(8, 2**28)},
    "q_offset is required": lambda: {"mask": ff.Mask(causal=True, key_lengths=ints(3, 3)).plan(1, 8)},
}


@pytest.mark.parametrize("message", ERRORS)
def test_bad_arguments_are_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ff.attention(**qkv(2, 2, 8) | ERRORS[message]())


@pytest.mark.filterwarnings("ignore:attention runs on PyTorch")
@pytest.mark.parametrize(("options", "reason"), [({"dtype": torch.float64}, "float64"), ({"dim": 264}, "head dims")])
def test_what_the_kernels_cannot_do_goes_to_pytorch_visibly(options, reason):
    inputs = qkv(1, 1, 8, **{"dtype": torch.float32} | options)
    with ff.record_paths() as paths:
        torch.testing.assert_close(ff.attention(**inputs), textbook(**inputs))
    assert [(path.backend, reason in path.reason) for path in paths] == [("torch", True)]
    with ff.backend("triton"), pytest.raises(RuntimeError, match=reason):
        ff.attention(**inputs)


def test_a_long_window_on_pytorch_is_done_in_blocks():
    inputs, mask = qkv(1, 1, 1100, 1200, dtype=torch.float64), ff.Mask(window=(40, 3), keep=randn(1100, 1200) > -1)
    with ff.backend("torch"):
        out = ff.attention(**inputs, mask=mask)
    expected = textbook(**inputs, mask=mask)
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), list(inputs.values()))) for x in (out, expected)))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_compiles_to_one_graph_with_dynamic_lengths(backend, monkeypatch):
    monkeypatch.undo()  # dynamo cannot trace the poisoned allocators

    def attend(q, k, v, keep, bias):
        return ff.attention(q, k, k, ff.Mask(causal=True, keep=keep), bias=bias, softcap=5.0) + ff.attention(q, k, v)

    torch._dynamo.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (37, 41):
        inputs = [*qkv(1, 2, length).values(), randn(length, length) > 0, randn(2, length, length, grad=True)]
        with ff.backend(backend), record_launches() as launches:
            results = [
                (out := function(*inputs), torch.autograd.grad(out.sum(), [*inputs[:3], inputs[4]]))
                for function in (compiled, attend)
            ]
        torch.testing.assert_close(*results, atol=4e-3, rtol=2e-3)
        assert sum(launch.name == "attention_fwd" for launch in launches) == (4 if backend == "triton" else 0)


def variant(launch):
    """What Triton would compile for a launch."""

    def describe(x):
        if isinstance(x, tuple):
            return tuple(map(describe, x))
        if type(x) is int:
            return x == 1, x % 16 == 0
        return x.dtype if torch.is_tensor(x) else type(x)

    return launch.name, describe(launch.args[:-1]), repr(launch.args[-1]) if launch.name != "list_tiles" else ""


def test_strides_that_follow_the_batch_soon_stop_compiling():
    with ff.backend("triton"), record_launches(execute=False) as launches:
        for batch in range(1, 30):
            x = randn(50, batch * 4, 48, dtype=torch.float16).transpose(0, 1)
            ff.scaled_dot_product_attention(x, x, x)
    assert len(set(map(variant, launches))) <= 7


def test_new_lengths_soon_stop_compiling():
    x = torch.empty(2, 4, 1000, 64, dtype=torch.float16, device=DEVICE)
    keep = torch.empty(2, 1, 1, 1000, dtype=torch.bool, device=DEVICE)
    with ff.backend("triton"), record_launches(execute=False) as launches:
        for length in range(1, 301):
            part = x[:, :, :length]
            ff.attention(part, part, part, ff.Mask(keep=keep[..., :length]))
            ff.attention(x[:, :, :1], x[:, :1, : length + 400], x[:, :1, : length + 400])
    assert len({variant(launch) for launch in launches if not launch.name.startswith("classify")}) <= 12


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ff.Mask(causal=True, window=(128, 0), key_lengths=ints(n)),
        lambda n: ff.Mask(cu_seqlens=ints(*range(0, 1000), n)),
        lambda n: ff.Mask(causal=True, keep=torch.ones(1, 1, 1, n, dtype=torch.bool, device=DEVICE)),
    ],
)
def test_memory_and_programs_are_linear_in_length(make):
    def cost(length):
        with ff.backend("triton"), record_launches(execute=False) as launches:
            ff.attention(**qkv(1, 4, length, dim=16, kv_heads=1), mask=make(length), dropout_p=0.1).sum().backward()
        tensors = [x for launch in launches for x in torch.utils._pytree.tree_leaves(launch.args) if torch.is_tensor(x)]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        return sum(storages.values()), sum(launch.programs for launch in launches)

    assert all(long <= 10.5 * short for short, long in zip(cost(4096), cost(40960), strict=True))
