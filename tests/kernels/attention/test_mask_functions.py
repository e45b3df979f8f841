"""`Mask(function=...)` gives what the tensor that FlexAttention makes of the same function gives."""

import dataclasses
import functools
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedformer as ff
from fusedformer.kernels.attention import mask_function, mask_kernels, mask_program, mask_tracer
from fusedformer.kernels.runtime.backend import capturing
from fusedformer.kernels.runtime.compat import TorchDispatchMode
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.kernels.runtime.tracing import disable_replay
from support.attention import ints, qkv, survivors_of, textbook
from support.interpreter import count_dot_work
from support.judge import DEVICE, DTYPES, check, on_kernels, randn
from support.replays import replaying

SIZES = BATCH, HEADS, L, S = 2, 2, 150, 200
GENERATOR = torch.Generator().manual_seed(0)
IDS = (torch.rand(BATCH, 700, generator=GENERATOR) < 0.015).cumsum(1).to(DEVICE)
TIMES = torch.rand(700, generator=GENERATOR).cumsum(0).to(DEVICE)
BLOCKS = (torch.rand(HEADS, 11, 11, generator=GENERATOR) < 0.5).to(DEVICE)
PREFIX, OFFSET, BOUNDARIES = ints(70, 10).int(), ints(50)[0], ints(0, 64, 100)


def causal(b, h, q, kv):
    return q >= kv


def window(b, h, q, kv):
    return (q >= kv) & (q - kv < np.int64(40))


def documents(b, h, q, kv):
    return (IDS[b, q] == IDS[b][kv]) & (q >= kv)


def in_place(b, h, q, kv):
    keep = torch.ones((), dtype=torch.bool, device=q.device)
    keep = keep & (q + 64 >= kv)
    keep &= kv > 3
    return keep.logical_xor(q == kv)


def neighbourhood(b, h, q, kv):
    centre = (q // 12).clamp(2, 9), (q % 12).clamp(min=2, max=9)
    return ((centre[0] - kv // 12).abs() <= 2) & (abs(centre[1] - kv % 12) <= 2)


def by_vectors(b, h, q, kv):
    return ((IDS[:, q] == IDS[:, kv]).sum() > 1) & (TIMES[..., None][q][0] > 1)


def morton(b, h, q, kv):
    """It has more numbers than a program has slots."""

    def every_other_bit(x):
        x = x & 0x55555555
        for shift, bits in (1, 0x33333333), (2, 0x0F0F0F0F), (4, 0x00FF00FF), (8, 0xFFFF):
            x = (x | x >> shift) & bits
        return x

    rows, columns = (every_other_bit(q >> axis) - every_other_bit(kv >> axis) for axis in (0, 1))
    return (rows >= -1) & (columns.abs() <= 2)


FUNCTIONS = {
    "window": window,
    "documents": documents,
    "prefix": flex.or_masks(causal, lambda b, h, q, kv: kv < PREFIX[b]),
    "and_masks": flex.and_masks(documents, lambda b, h, q, kv: abs(q + OFFSET - kv) <= 70 * (h + 1)),
    "everything": flex.noop_mask,
    "padding": lambda b, h, q, kv: ~(kv >= PREFIX[b]),
    "queries": lambda b, h, q, kv: torch.where(h == 0, q < 64, q != 3),
    "blocks": lambda b, h, q, kv: BLOCKS[h, q // 64, kv // 64],
    "by distance": lambda b, h, q, kv: IDS[-1][q - kv] % 2 == 1,
    "dilated": lambda b, h, q, kv: ((q - kv) % 3 == 1) & (torch.div(kv - q, 7, rounding_mode="floor") // -2 > 1),
    "hashed": lambda b, h, q, kv: ((q * 2654435761 + kv * 40503) >> 7 ^ ~(kv << 2)) & 3 > 0,
    "wrapped round": lambda b, h, q, kv: (q - kv).int() * 100_000_000 > 0,
    "floats": lambda b, h, q, kv: ((TIMES[q] - TIMES[kv]) ** 2).sqrt().floor() / 3 < 9.5 - TIMES[q].half().cos(),
    "products": lambda b, h, q, kv: TIMES[0].double() * TIMES[q] - TIMES[q] * TIMES[kv] > -99,
    "searched": lambda b, h, q, kv: torch.searchsorted(BOUNDARIES, q, right=True) == torch.bucketize(kv, BOUNDARIES),
    "extremes": lambda b, h, q, kv: torch.maximum(q, kv).where(q - kv > 0, 2 * q * -kv).bool() & (100 - q > kv - 99),
    "towards zero": lambda b, h, q, kv: (
        torch.div(q - kv, 4, rounding_mode="trunc") <= (kv - q).fmod(-7).masked_fill(q < 9, 2)
    ),
    "shapes": lambda b, h, q, kv: (
        torch.full(q.shape, True, device=q.device) & (torch.abs(input=q - kv) < IDS[b].size(0) // 9)
    ),
    "in place": in_place,
    "morton": morton,
    "long shifts": lambda b, h, q, kv: (0b1011 >> q - kv & 1 == 1) | (1 << kv - q & 0b1100 > 0),
    "rounded floats": lambda b, h, q, kv: TIMES[q] // 7 == (TIMES[kv] - TIMES[kv].fmod(7)) / 7,
    "neighbourhood": neighbourhood,
    "roundings": lambda b, h, q, kv: (
        (((q - kv) / 2).round() + ((kv - q) / 3).ceil() - ((q - kv) / 5).trunc()).long() % 2 == 0
    ),
    "signs": lambda b, h, q, kv: (
        (torch.sign(q - kv) + (kv - q - 9).relu() < 1) & ~(TIMES[q] - TIMES[kv] + 9).sqrt().isnan()
    ),
    "logarithms": lambda b, h, q, kv: (
        (kv % 4 < (q - kv).abs().add(1).log2().floor() - 3) | (((q - kv) / 9).exp() + (q + kv + 1).log() < 4.321)
    ),
}


def dense(function, *sizes):
    return flex.create_mask(function, *sizes, device=DEVICE)


def kinds_of(keep):
    rows = [row.split(64, 3) for row in keep.split(64, 2)]
    kinds = [[2 * x.any((2, 3)).long() - x.all((2, 3)).long() for x in row] for row in rows]
    return torch.stack([torch.stack(row, -1) for row in kinds], -2)


def check_function(function, mask=None, kernels=("attention_fwd",), keep=None, **inputs):
    mask, (q, k) = mask or ff.Mask(), (inputs["q"], inputs["k"])
    keep = dense(function, *q.shape[:3], k.shape[2]) if keep is None else keep
    spelled = dataclasses.replace(mask, keep=keep if mask.keep is None else keep & mask.keep)
    survivors = survivors_of(q, k, mask, inputs["dropout_p"], 7) if "dropout_p" in inputs else None

    def fused(**arguments):
        torch.manual_seed(7)
        return ff.attention(**arguments, mask=dataclasses.replace(mask, function=function))

    check(fused, functools.partial(textbook, mask=spelled, survivors=survivors), kernels, **inputs)


def assert_same_on_pytorch(function, mask=None, keep=None, **inputs):
    mask, (q, k) = mask or ff.Mask(), (inputs["q"], inputs["k"])
    keep = dense(function, *q.shape[:3], k.shape[2]) if keep is None else keep
    leaves = [x for x in inputs.values() if torch.is_tensor(x) and x.requires_grad]
    with ff.backend("torch"):
        out = ff.attention(**inputs, mask=dataclasses.replace(mask, function=function))
    expected = textbook(**inputs, mask=dataclasses.replace(mask, keep=keep if mask.keep is None else keep & mask.keep))
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.sin().sum(), leaves)] for x in (out, expected)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_program_its_bounds_and_its_plan_agree_with_the_function(name, monkeypatch):
    keep, device = dense(FUNCTIONS[name], *SIZES), IDS.device
    program, kinds = mask_tracer.trace(FUNCTIONS[name], SIZES, device)[0], kinds_of(keep)
    assert (mask_function.LazyKeep.of(program, SIZES, device).compute() == keep).all()
    bounded = mask_program.bound_tiles(program, mask_function.indices_of(program, SIZES, device))
    assert ((bounded == kinds) | (bounded == mask_program.PARTIAL)).all()
    assert (bounded == kinds).all() or name not in ("window", "documents", "prefix", "blocks", "padding")
    monkeypatch.setattr(mask_function, "BOUNDS_AT_ONCE", 1)
    for threshold in 0, 2**16:
        monkeypatch.setattr(mask_kernels, "BOUND_FROM", threshold)
        with record_launches() as launches, disable_replay():  # A replay would fill buffers of its own.
            mask_kernels.plan_program(program, SIZES, device)
        assert (launches[0].args[2].view(bounded.shape) == kinds).all()


@pytest.mark.parametrize("name", ["and_masks", "everything", "padding", "queries", "by distance"])
def test_forward_and_backward(name):
    check_function(FUNCTIONS[name], **qkv(2, 2, 70, 135, kv_heads=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_with_dropout_and_a_trainable_bias(dtype):
    inputs = qkv(2, 1, 70, dtype=dtype) | {"bias": randn(1, 1, 70, 70, dtype=dtype, grad=True), "dropout_p": 0.25}
    check_function(documents, kernels=("attention_dbias",), **inputs)


FIELDS = {
    "causal, lengths": lambda n: ff.Mask(causal=True, key_lengths=ints(n - 9), q_offset=ints(5)),
    "window, padding": lambda n: ff.Mask(window=(70, 3), keep=randn(1, 1, 1, n) > -1),
    "mask tensor": lambda n: ff.Mask(keep=randn(n, n) > -1),
    "documents": lambda n: ff.Mask(cu_seqlens=ints(0, 3, 3, n - 2)),
}


@pytest.mark.parametrize("name", FIELDS)
def test_with_other_fields_and_score_features(name):
    def function(b, h, q, kv):
        return (abs(q - kv) < 30 + 60 * h) | (kv < 5)

    def inputs(n, dtype):
        options = {"bias": randn(1, 1, n, n, dtype=dtype, grad=True), "sinks": randn(2, dtype=dtype, grad=True)}
        return qkv(1, 2, n, dim=16, dtype=dtype) | options | {"alibi_slopes": randn(2, dtype=dtype).abs() / 9}

    check_function(function, FIELDS[name](80), softcap=4.0, **inputs(80, torch.float16))
    assert_same_on_pytorch(function, FIELDS[name](600), **inputs(600, torch.float64))


def test_a_function_that_changes_an_index_does_not_move_the_mask_tensor():
    def function(b, h, q, kv):
        q += 3
        return q >= kv

    x, keep = qkv(1, 1, 20, dtype=torch.float64), dense(lambda b, h, q, kv: q + 3 >= kv, 1, 1, 20, 20)
    assert_same_on_pytorch(function, ff.Mask(keep=randn(20, 20) > 0), keep, **x)


def test_a_constant_bias_weights_and_decoding():
    inputs = qkv(2, 4, 3, 300, kv_heads=2, grad=False) | {"bias": randn(3, 300, dtype=torch.float16)}
    check_function(lambda b, h, q, kv: q + 200 >= kv, kernels=["combine_splits"], return_weights=True, **inputs)
    check_function(lambda b, h, q, kv: kv % 4 != h, **inputs)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_on_a_paged_cache(backend):
    x, mask = qkv(2, 2, 5, 96, grad=False), ff.Mask(key_lengths=ints(90, 40))
    pages = {name: x[name].unflatten(2, (6, 16)).transpose(1, 2).flatten(0, 1) for name in "kv"}
    with ff.backend(backend):
        mask = dataclasses.replace(mask, function=FUNCTIONS["and_masks"])
        out = ff.attention(**x | pages, mask=mask, block_table=ints(*range(12)).view(2, 6))
        torch.testing.assert_close(out, ff.attention(**x, mask=mask), atol=2e-3, rtol=0)


@pytest.mark.parametrize("function", [documents, by_vectors, lambda b, h, q, kv: window(b, h, q, kv) | (kv < 4)])
def test_long_inputs_on_pytorch(function):
    keep = function is by_vectors and (IDS[:, :, None] == IDS[:, None]).all(0) & (TIMES[:, None] > 1)
    x = qkv(2, 1, 700, dim=8, dtype=torch.float64)
    assert_same_on_pytorch(function, keep=keep if function is by_vectors else None, **x)


def test_block_masks():
    x = qkv(2, 1, 100, 140)
    check_function(
        flex.create_block_mask(documents, 2, None, 100, 140, DEVICE, 32), keep=dense(documents, 2, 1, 100, 140), **x
    )
    # Its lists decide what its function does not: the first row of blocks has a partial one, and the second a full one.
    lists = [
        ints(*values).int().view(1, 1, 2, -1) for values in [(1, 0), (0, 2, 1, 2, 1, 0), (0, 1), (1, 0, 2, 2, 0, 1)]
    ]
    blocks = flex.BlockMask.from_kv_blocks(
        lists[0][..., 0], lists[1], lists[2][..., 0], lists[3], 64, causal, (100, 140)
    )
    keep = torch.zeros(100, 140, dtype=torch.bool, device=DEVICE)
    keep[:64, :64], keep[64:, 128:] = dense(causal, 1, 1, 64, 64), True
    check_function(blocks, keep=keep, **x)
    assert torch.equal(ff.attention(**x, mask=blocks), ff.attention(**x, mask=ff.Mask(function=blocks)))
    plan = ff.Mask(function=blocks).plan(100, 140)
    with on_kernels() as launches:
        assert torch.equal(ff.attention(**x, mask=plan), ff.attention(**x, mask=plan))
    assert [launch.name for launch in launches].count("list_tiles") == 1
    with pytest.raises(ValueError, match=r"BlockMask must broadcast to \[1, 2, 70, 70\]"):
        ff.attention(**qkv(), mask=blocks)


def test_an_unplanned_block_mask_sees_writes_that_pytorch_does_not_count():
    x, reach = qkv(1, 1, 70, grad=False), ints(5)[0]
    blocks = flex.create_block_mask(lambda b, h, q, kv: abs(q - kv) < reach, None, None, 70, 70, DEVICE)
    for _ in range(2):
        check_function(blocks, keep=dense(blocks.mask_mod, 1, 1, 70, 70), **x)
        reach.data += 70


def test_a_batch_shares_one_pool_of_keys_and_may_be_shorter_than_its_block_mask():
    x = qkv(2, 1, 20, 70) | {name: randn(1, 1, 70, 32, dtype=torch.float16, grad=True) for name in "kv"}
    blocks = flex.create_block_mask(lambda b, h, q, kv: kv // 16 % 3 == b, 3, None, 20, 70, DEVICE, 16)
    spelled = ff.Mask(keep=dense(blocks.mask_mod, 2, 1, 20, 70))

    def repeated(q, k, v):
        return textbook(q, k.repeat(2, 1, 1, 1), v.repeat(2, 1, 1, 1), spelled)

    check(functools.partial(ff.attention, mask=blocks), repeated, **x)


def test_a_sliced_block_mask_decodes_and_one_without_a_function_shows_whole_blocks():
    x, whole = qkv(2, 2, 1, 140, grad=False), flex.create_block_mask(documents, 2, None, 140, 140, DEVICE, 32)
    blocks, position = whole[:, :, ints(3)], ints(100)[0]
    blocks.seq_lengths = (1, 140)
    with pytest.raises(ValueError, match="Cannot use mask_mod from a sliced BlockMask"):
        ff.attention(**x, mask=blocks)
    blocks.mask_mod = lambda b, h, q, kv: documents(b, h, q + position, kv)
    check_function(blocks, keep=dense(documents, 2, 1, 140, 140)[:, :, 100:101], **x)
    blocks = flex.BlockMask.from_kv_blocks(
        ints(2).int().view(1, 1, 1), ints(4, 1, 0, 2, 3).int().view(1, 1, 1, 5), BLOCK_SIZE=32, seq_lengths=(1, 140)
    )
    check_function(blocks, keep=dense(lambda b, h, q, kv: kv // 32 % 3 == 1, 1, 1, 1, 140), **x)


@pytest.mark.interpreter
@pytest.mark.counts_calls
def test_hidden_tiles_are_skipped():
    with count_dot_work() as work, on_kernels():
        ff.attention(**qkv(1, 1, 320), mask=ff.Mask(function=window)).sum().backward()
    assert work.total == (5 + 4) * 9 * 64 * 64 * 32  # Nine live tiles, and nine products for each.


class Allocations(TorchDispatchMode):
    """The most bytes that live tensors made inside the block held together, and the sum of all their sizes."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.total = {}, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(x) and (address := (storage := x.untyped_storage()).data_ptr()) not in self.live:
                self.live[address] = storage.nbytes()
                self.total += storage.nbytes()
                weakref.finalize(storage, self.live.pop, address)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.counts_calls
def test_a_window_at_128k_tokens_takes_little_memory():
    q, mask = randn(1, 1, 2**17, 8, dtype=torch.float16), ff.Mask(function=window)
    with ff.backend("triton"), record_launches(execute=False), Allocations() as kernels:
        ff.attention(q, q, q, mask)
    assert kernels.peak < 200 * 2**20
    if DEVICE == "cpu":
        with ff.backend("torch"), Allocations() as pytorch:
            out = ff.attention(q.float(), q.float(), q.float(), mask)
        assert pytorch.peak < 100 * 2**20 and pytorch.total < 2**31  # The dense mask has 2**34 elements.
        torch.testing.assert_close(
            out[:, :, -9:],
            textbook(*(x.float() for x in (q[:, :, -9:], q[:, :, -99:], q[:, :, -99:])), ff.Mask(window=(39, 0))),
        )


@pytest.mark.counts_calls
def test_a_plan_is_reused_until_what_the_function_reads_changes():
    x, ids, reach = qkv(1, 1, 130, grad=False), IDS[0].clone(), [20.0]

    def function(b, h, q, kv):
        return (ids[q] == ids[kv]) & (q - kv < reach[0])

    def plans():
        with on_kernels() as launches:
            out = ff.attention(**x, mask=plan)
        torch.testing.assert_close(
            out, textbook(**x, mask=ff.Mask(keep=dense(function, 1, 1, 130, 130))), atol=4e-3, rtol=0
        )
        return len(launches) > 1

    plan = ff.Mask(function=function).plan(130, 130)
    assert plans() and not plans()
    ids.zero_()
    assert plans()
    reach[0] = 100.0
    assert plans() and not plans()


@pytest.mark.counts_calls
def test_both_passes_of_a_selective_checkpoint_make_their_own_tiles():
    x, plan = qkv(1, 1, 20), ff.Mask(function=window).plan(20, 20)
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    with on_kernels() as launches:
        checkpoint(ff.attention, **x, mask=plan, use_reentrant=False, context_fn=contexts).sum().backward()
    assert [launch.name for launch in launches].count("list_tiles") == 2


@pytest.mark.counts_calls
def test_a_graph_neither_borrows_a_plan_nor_lends_its_own():
    x, plan, counts = qkv(1, 1, 20, grad=False), ff.Mask(function=window).plan(20, 20), []
    for context in capturing, nullcontext, capturing:
        with context(), on_kernels() as launches:
            ff.attention(**x, mask=plan)
        counts.append(len(launches))
    assert counts == [3, 3, 3]


def test_new_numbers_and_tensors_compile_nothing():
    def text(width, ids):
        return mask_tracer.trace(lambda b, h, q, kv: (q - kv < width) & (ids[q] == ids[kv]), SIZES, ids.device)[0].text

    assert text(1, IDS[0]) == text(4096, IDS[1, :300])


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_backward_has_the_mask_of_the_forward(backend):
    x, ids, offset, blocks = qkv(1, 1, 70), IDS[0].clone(), OFFSET.clone(), BLOCKS[0].clone()
    with ff.backend(backend):
        outs = [ff.attention(**x, mask=ff.Mask(function=lambda b, h, q, kv: ids[q] * offset > kv)) for _ in range(2)]
        expected = torch.autograd.grad(outs[0].sum(), x["k"])
        ids.add_(3), offset.zero_()
        torch.testing.assert_close(torch.autograd.grad(outs[1].sum(), x["k"]), expected)
        out = ff.attention(**x, mask=ff.Mask(function=lambda b, h, q, kv: blocks[q // 8, kv // 8]))
    if backend == "triton":  # A table of pairs may be huge, so it is not copied.
        blocks.logical_not_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_function_with_no_program_runs_on_pytorch():
    with ff.record_paths() as paths:
        ff.attention(**qkv(), mask=ff.Mask(function=lambda b, h, q, kv: (q - kv).float().cos() > 0))
    assert paths[0].backend == "torch" and "cannot apply `cos`" in paths[0].reason


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, h, q, kv: q >= kv and kv > 3, "Python value of an index"),
        (lambda b, h, q, kv: kv < [3, 4][h], "Python value of an index"),
        (lambda b, h, q, kv: q - kv, "must return a bool, got torch.int64"),
        (lambda b, h, q, kv: None, "must return one bool, got None"),
        (lambda b, h, q, kv: BLOCKS[h], "must return one bool, got a vector"),
        (lambda b, h, q, kv: (q - kv).cos(), "must return one bool, got torch.float32"),
        (lambda q, kv: q >= kv, "takes 2 positional arguments"),
        (lambda b, h, q, kv: PREFIX[q] > kv, "axis of size 2 up to 69"),
        (lambda b, h, q, kv: PREFIX[:0][q - kv] > 0, "an empty tensor"),
        (lambda b, h, q, kv: kv < {}["width"], "KeyError: 'width'"),
    ],
)
def test_errors_say_why(backend, function, message):
    with (
        ff.backend(backend),
        pytest.raises((TypeError, ValueError), match=f"mask function cannot be evaluated.*{message}"),
    ):
        ff.attention(**qkv(), mask=ff.Mask(function=function))


def test_a_tensor_is_not_a_function():
    with pytest.raises(TypeError, match="function must be a callable or a BlockMask"):
        ff.Mask(function=BLOCKS)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_compiled_step_makes_its_function_and_serves_other_lengths(backend, monkeypatch):
    monkeypatch.undo()  # The compiler cannot follow the allocators that poison memory.

    def step(q, ids, width):
        inner = flex.and_masks(lambda b, h, i, j: ids[b, i] == ids[b][j], lambda b, h, i, j: abs(i - j) <= width)
        return ff.attention(q, q, q, ff.Mask(function=flex.or_masks(inner, lambda b, h, i, j: -j > ~i // 4)))

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, length, width in ("default", 70, 9), ("fail_on_recompile", 90, 21):
        q = randn(1, 1, length, 16, grad=True)
        with ff.backend(backend), torch.compiler.set_stance(stance):
            outs = [call(q, IDS[:1, :length].clone(), width) for call in (compiled, step)]
        torch.testing.assert_close(*([out, *torch.autograd.grad(out.sum(), q)] for out in outs))


@pytest.mark.parametrize("function", [lambda b, h, q, kv: abs(IDS[b, q] - kv) < 9, by_vectors])
def test_a_compiled_checkpoint_takes_a_function(function, monkeypatch):
    monkeypatch.undo()  # The compiler cannot follow the allocators that poison memory.

    def layer(q):
        return ff.attention(q, q, q, ff.Mask(function=function))

    torch.compiler.reset()
    compiled = torch.compile(lambda q: checkpoint(layer, q, use_reentrant=False), fullgraph=True, backend="aot_eager")
    q = randn(1, 1, 20, 16, grad=True)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.sum(), q)] for out in (compiled(q), layer(q))))


@torch.compiler.allow_in_graph
def plus_one(x):
    return x + 1


def changed_after_abs(b, h, q, kv):
    distance = q - kv
    size = abs(distance)
    distance += 20
    return size < 9


def breaks_the_graph(b, h, q, kv):
    size = abs(q - kv)
    return size < torch.compiler.disable(lambda: 9)()


@pytest.mark.parametrize(
    ("function", "has_program"),
    [
        (lambda b, h, q, kv: abs(q - kv) < 9, True),
        (lambda b, h, q, kv: kv < IDS[b].shape[-1] // 9 + q.ndim, True),
        (lambda b, h, q, kv: plus_one(q - kv) < 9, False),
        (changed_after_abs, False),
        (breaks_the_graph, True),
    ],
)
def test_what_the_compiler_hides_is_not_guessed(function, has_program, monkeypatch):
    monkeypatch.undo()  # The compiler cannot follow the allocators that poison memory.

    def step():
        source = mask_function.read(function, None, SIZES, IDS.device)[0]
        return mask_function.LazyKeep.of(source, SIZES, IDS.device).compute(), type(source) is mask_function.Program

    torch.compiler.reset()
    keep, is_program = torch.compile(step, fullgraph=function is not breaks_the_graph, backend="eager")()
    assert (keep == dense(function, *SIZES)).all() and is_program >= has_program


@pytest.fixture
def replays(monkeypatch):
    yield from replaying(monkeypatch)


def test_replayed_planning_follows_new_tensors(replays, monkeypatch):
    monkeypatch.setattr(mask_kernels, "BOUND_FROM", 0)
    x = qkv(1, 1, 130, grad=False)
    for ids in IDS[0, :130], IDS[0, :130] * 0, IDS[1, :130]:
        with ff.backend("triton"):
            out = ff.attention(**x, mask=ff.Mask(function=lambda b, h, q, kv, ids=ids: ids[q] == ids[kv]))
        torch.testing.assert_close(out, textbook(**x, mask=ff.Mask(keep=ids[:, None] == ids)), atol=4e-3, rtol=0)
    assert len(replays) == 4  # The plan and the forward, twice.


def test_a_callable_dataclass_is_called_each_time(replays):
    @dataclasses.dataclass
    class Window:
        def __call__(self, b, h, q, kv):
            return q - kv <= reach

    x = qkv(1, 1, 20, grad=False)
    for reach in 5, 1:
        with ff.backend("triton"):
            out = ff.attention(**x, mask=ff.Mask(function=Window()))
        torch.testing.assert_close(out, textbook(**x, mask=ff.Mask(window=(reach, None))), atol=4e-3, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_has_second_derivatives():
    class Model(torch.nn.Module):
        def forward(self, q):
            return ff.attention(q, q, q, ff.Mask(function=window))

    def curvature(call):
        (slope,) = torch.autograd.grad(call(q).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q)

    q = randn(1, 1, 70, 16, grad=True)
    with on_kernels("classify_function_tiles"):
        result = curvature(torch.export.export(Model(), (q.detach(),)).module())
    torch.testing.assert_close(
        result, curvature(lambda q: textbook(q, q, q, ff.Mask(window=(39, 0)))), atol=1e-3, rtol=1e-3
    )
