"""A paged cache gives what the dense cache of the same keys gives, and nothing else in it is read."""

import dataclasses
import itertools

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.attention import paged_cache
from support.attention import ints, qkv, spell_out, textbook
from support.interpreter import count_dot_work
from support.judge import DEVICE, DTYPES, assert_accurate, on_kernels, randn
from support.memory import PeakMemory


@pytest.fixture(params=["kernels", "torch", "torch without reading"])
def attend(request, monkeypatch):
    """`ff.attention` on one path. Only the second sees the table's values on the host, as it does on a CPU."""
    if request.param != "torch":
        monkeypatch.setattr(paged_cache, "can_sync", lambda tensor: False)

    def call(*args, **kwargs):
        with on_kernels("attention_fwd") if request.param == "kernels" else ff.backend("torch"):
            return ff.attention(*args, **kwargs)

    call.reads = request.param == "torch" and DEVICE == "cpu"
    return call


def paginate(keys, values, needed, page_size, width):
    """Shuffled pages of each sequence's [kv heads, length, dim], with NaN and wild entries wherever not `needed`."""
    order = iter(torch.randperm(len(keys) * width + 1).tolist())
    heads, dims = keys[0].shape[0], [keys[0].shape[2], values[0].shape[2]]
    pool = keys[0].new_full((len(keys) * width + 1, page_size, heads, sum(dims)), torch.nan).transpose(1, 2)
    wild = itertools.cycle([-1, next(order), 2**31 - 1])
    table = torch.tensor([[next(wild) for _ in range(width)] for _ in keys], dtype=torch.int32)
    for row, (k, v, is_needed) in enumerate(zip(keys, values, needed, strict=True)):
        positions = is_needed.nonzero()[:, 0].cpu()
        for entry in (positions // page_size).unique():
            table[row, entry] = next(order)
        pool[table[row, positions // page_size], :, positions % page_size] = torch.cat([k, v], 2)[
            :, positions
        ].transpose(0, 1)
    return *pool.split(dims, 3), table.to(DEVICE)


def batched(page_size, width, mask, queries=1, batch=3, heads=4, kv_heads=2, **sizes):
    """Dense inputs, and the same as pages."""
    x = qkv(batch, heads, queries, page_size * width, kv_heads=kv_heads, grad=False, **sizes)
    needed = spell_out(dataclasses.replace(mask, keep=None), batch, queries, page_size * width)[0].any(2)[:, 0]
    k, v, table = paginate(x["k"], x["v"], needed, page_size, width)
    return x | {"mask": mask}, x | {"mask": mask, "k": k, "v": v, "block_table": table}


def packed(page_size, queries, keys, spare=0, heads=4, kv_heads=2, dtype=torch.float16, **fields):
    cu_q, cu_k = (ints(0, *itertools.accumulate(counts)) for counts in (queries, keys))
    mask = ff.Mask(cu_seqlens=cu_q, cu_seqlens_k=cu_k, **{"causal": True} | fields)
    x = qkv(1, heads, sum(queries) + spare, sum(keys), kv_heads=kv_heads, dtype=dtype, grad=False)
    needed = spell_out(mask, 1, sum(queries) + spare, sum(keys))[0].any(2)[0, 0].split(keys)
    k, v, table = paginate(
        x["k"][0].split(keys, 1), x["v"][0].split(keys, 1), needed, page_size, max(keys) // page_size + 2
    )
    return x | {"mask": mask}, x | {"mask": mask, "k": k, "v": v, "block_table": table}


def judge(attend, dense, paged, **options):
    options["return_lse"] = options.get("return_lse", False)
    doubles = {name: x.double() for name, x in (dense | options).items() if torch.is_tensor(x)}
    results = attend(**paged, **options), textbook(**dense, **options), textbook(**dense | options | doubles)
    for triple in zip(*results, strict=True) if options["return_lse"] else [results]:
        assert_accurate(*triple)


@pytest.mark.parametrize(("page_size", "width"), [(16, 19), (24, 13), (17, 18), (128, 3), (300, 1)])
def test_decoding_on_any_page_size(attend, page_size, width):
    judge(attend, *batched(page_size, width, ff.Mask(key_lengths=ints(299, 0, 17))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_window_leaves_earlier_pages_alone(attend, dtype):
    lengths = ints(150, 3, 64)
    mask = ff.Mask(causal=True, window=(37, 0), key_lengths=lengths, q_offset=lengths - 4)
    judge(attend, *batched(16, 10, mask, 4, dtype=dtype, dim=40, v_dim=24), return_lse=True)


@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, {"causal": True, "q_offset": 9}, {"window": (5, 30), "q_offset": -20}]
)
def test_chunked_prefill(attend, mask):
    judge(attend, *batched(48, 3, ff.Mask(**mask), 45, batch=1, heads=3, kv_heads=1))


def test_a_mask_tensor_and_a_bias_cover_the_room_in_a_row(attend):
    mask = ff.Mask(key_lengths=ints(90, 31), keep=randn(2, 1, 70, 96) > 0, window=(40, None), q_offset=ints(60, 0))
    judge(
        attend, *batched(16, 6, mask, 70, batch=2, heads=3, kv_heads=1), bias=randn(1, 3, 70, 96, dtype=torch.float16)
    )


@pytest.mark.parametrize("window", [None, (20, 0)])
def test_packed_prefill_beside_decoding(attend, window):
    inputs = packed(24, [1, 0, 41, 1, 1, 3, 0], [130, 50, 75, 1, 0, 2, 0], spare=5, heads=3, kv_heads=1, window=window)
    judge(attend, *inputs, return_lse=True)


@pytest.mark.parametrize("form", ["batched", "packed"])
def test_score_features_with_split_keys(attend, form):
    mask = ff.Mask(causal=True, key_lengths=ints(400, 30), q_offset=ints(398, 28))
    inputs = (
        batched(32, 13, mask, 2, batch=2, kv_heads=1) if form == "batched" else packed(32, [2, 1], [400, 30], 1, 4, 1)
    )
    slopes = randn(2, 4).abs() / 20 if form == "batched" else randn(4).abs() / 20
    judge(attend, *inputs, softcap=3.0, sinks=randn(4), alibi_slopes=slopes, relative_bias=randn(4, 9), return_lse=True)


def test_any_layout_of_the_table_and_the_pages(attend):
    dense, paged = batched(16, 3, ff.Mask(key_lengths=ints(40, 5, 17)), dim=20)
    table = paged["block_table"].long()
    table[table > 2**30] = 2**32
    judge(attend, dense, paged | {"block_table": torch.cat([table, table], 1)[:, :3]})
    judge(attend, dense, paged | {"block_table": table.T.contiguous().T, "k": paged["k"].contiguous()})
    judge(attend, dense, paged | {"mask": paged["mask"].plan(1, 48)})


@pytest.mark.counts_calls
@pytest.mark.parametrize("trouble", ["autocast", "odd dim", "odd address", "transposed"])
def test_a_large_pool_is_not_copied(attend, trouble):
    dense, paged = batched(16, 3, ff.Mask(key_lengths=ints(40, 5, 17)), dim=20 if trouble == "odd dim" else 32)
    for name in "kv":
        pages, shift = paged[name], int(trouble == "odd address")
        pool = pages.new_zeros(2000 * pages[0].numel() + shift)[shift:].view(2000, *pages.shape[1:])
        paged[name] = pool.mT.contiguous().mT if trouble == "transposed" else pool
        paged[name][: len(pages)] = pages
    with torch.autocast(DEVICE, torch.bfloat16, enabled=trouble == "autocast"), PeakMemory() as memory:
        out = attend(**paged)
    assert memory.peak < pool.nbytes // 8 and out.dtype == (torch.bfloat16 if trouble == "autocast" else torch.float16)
    torch.testing.assert_close(out.float(), textbook(**dense).float(), rtol=torch.finfo(out.dtype).eps, atol=3e-3)
    if not attend.reads:
        paged["block_table"][0, 1] = 2000
        assert attend(**paged).isnan().flatten(1).all(1).tolist() == [True, False, False]


def test_pages_past_32_bit_offsets():
    _, paged = batched(16, 2, ff.Mask(), batch=1, heads=1, kv_heads=1)
    far = torch.empty(2**31 + 512, dtype=torch.float16, device=DEVICE).as_strided((3, 1, 16, 32), (2**30, 0, 32, 1))
    far.copy_(paged["k"])
    with on_kernels():
        assert torch.equal(ff.attention(**paged | {"k": far}), ff.attention(**paged))


@pytest.mark.interpreter
@pytest.mark.counts_calls
def test_a_packed_decode_reads_each_key_once_for_its_group_of_heads():
    _, paged = packed(16, [1] * 12, [64] * 12, heads=8, kv_heads=1)
    with count_dot_work() as work, on_kernels() as launches:
        ff.attention(**paged)
    assert work.total == 12 * 2 * 16 * 64 * 32 and len(launches) == 1  # For each sequence, two products of 16 rows.


@pytest.mark.interpreter
@pytest.mark.counts_calls
def test_a_sequence_is_split_by_its_own_length_and_not_the_tables():
    _, paged = batched(16, 32, ff.Mask(key_lengths=ints(512)), batch=1, kv_heads=1)
    with on_kernels("combine_splits") as launches:
        ff.attention(**paged | {"block_table": paged["block_table"].repeat(1, 4)})
    partials = launches[0].args[7]
    assert (partials[0, :, 33] > 0).sum() == 4


@pytest.mark.parametrize("form", ["batched", "packed"])
@pytest.mark.parametrize("fault", [-1, 10**6, 2**32, "short"])
def test_a_bad_table_is_refused_or_gives_nan(attend, form, fault):
    _, x = (
        batched(16, 17, ff.Mask(key_lengths=ints(20, 270)), batch=2)
        if form == "batched"
        else packed(16, [1, 1], [20, 270])
    )
    good, table = attend(**x, return_lse=True)[0], x["block_table"].long()
    if fault == "short":
        table = table[:, :16]
    else:
        table[1, 16] = fault
    if attend.reads:
        with pytest.raises(
            ValueError, match="room for 256 keys" if fault == "short" else rf"table\[1, 16\] is {fault}"
        ):
            attend(**x | {"block_table": table})
        return
    out, lse = attend(**x | {"block_table": table}, return_lse=True)
    axis = 0 if form == "batched" else 2
    assert out.select(axis, 1).isnan().all() and lse.select(axis, 1).isnan().all()
    torch.testing.assert_close(out.select(axis, 0), good.select(axis, 0))


def test_empty_things():
    q, pool, table = randn(2, 2, 1, 16), randn(3, 1, 16, 16), ints(0, 1)[:, None]
    assert ff.attention(q[:0], pool, pool, block_table=table[:0]).shape == (0, 2, 1, 16)
    assert ff.attention(q[:, :, :0], pool, pool, block_table=table).shape == (2, 2, 0, 16)
    assert not ff.attention(q, pool, pool, block_table=table[:, :0]).any()
    assert not ff.attention(q, pool[:0], pool[:0], ff.Mask(key_lengths=ints(0, 0)), block_table=table).any()
    assert not ff.attention(q[:1], pool, pool, ff.Mask(cu_seqlens=ints(0)), block_table=table[:0]).any()


REFUSED = {
    "block_table must be an int32 or int64": lambda x: {"block_table": x["block_table"].float()},
    r"block_table must be \[sequences": lambda x: {"block_table": x["block_table"][0]},
    "a row for each of the 2 sequences": lambda x: {"block_table": x["block_table"][:1]},
    "block_table must be on": lambda x: {"block_table": x["block_table"].to("meta")},
    "v must have shape": lambda x: {"v": x["v"][1:]},
    "block_table has no gradient": lambda x: {"q": x["q"].requires_grad_()},
    "dropout_p cannot": lambda x: {"dropout_p": 0.1},
    "return_weights cannot": lambda x: {"return_weights": True},
    "bias cannot": lambda x: {"bias": randn(3, 25)},
    "key_lengths cannot": lambda x: {"mask": dataclasses.replace(x["mask"], causal=False, key_lengths=ints(3))},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(message):
    _, x = packed(16, [1, 2], [20, 5])
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ff.attention(**x | REFUSED[message](x))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_one_compiled_graph_serves_changing_batches(backend):
    def step(q, k, v, cu_q, cu_k, table):
        return ff.attention(q, k, v, ff.Mask(cu_seqlens=cu_q, cu_seqlens_k=cu_k, causal=True), block_table=table)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")

    def attend(q, k, v, mask, block_table, return_lse):
        with ff.backend(backend):
            return compiled(q, k, v, mask.cu_seqlens, mask.cu_seqlens_k, block_table)

    judge(attend, *packed(16, [1, 9, 1, 1, 1, 1], [20, 20, 3, 1, 1, 1]))
    with torch.compiler.set_stance("fail_on_recompile"):
        judge(attend, *packed(16, [12, 1, 1, 1, 2], [70, 5, 3, 9, 2]))
