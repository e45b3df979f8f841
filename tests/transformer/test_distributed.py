"""Two real processes on gloo over loopback. They start once, run every check, and report each by name."""

import gc
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.nn.parallel import DistributedDataParallel

import fusedformer as ff
from fusedformer.distributed import _divide_heads
from support.huggingface import assert_same, build, fused_copy, text
from support.judge import on_kernels

RANKS = 2
CHECKS = {}


def on_each_rank(function):
    CHECKS[function.__name__] = function
    return function


def textbook(q, k, v, visible, bias=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT / q.shape[3] ** 0.5 + (0 if bias is None else bias)).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    return scores.softmax(3)[..., : k.shape[2]] @ v, scores.logsumexp(3)


def compare_with_textbook(rank, heads, kv_heads, mask, visible, batch=1, **shared):
    queries, keys = visible.shape[-2:]
    whole = [torch.randn(batch, heads, queries, 16), *torch.randn(2, batch, kv_heads, keys, 16)]
    upstream = [torch.randn(batch, heads, queries, 16), torch.randn(batch, heads, queries)]

    def own(x):
        return x.detach().float().chunk(RANKS, dim=2)[rank]

    exact = [x.double().requires_grad_() for x in (*whole, *shared.values())]
    expected = textbook(*exact[:3], visible, **dict(zip(shared, exact[3:], strict=True)))
    torch.autograd.backward(expected, [x.double() for x in upstream])
    leaves = [own(x).requires_grad_() for x in whole] + [x.requires_grad_() for x in shared.values()]
    results = ff.distributed.attention(*leaves[:3], mask, return_lse=True, **shared)
    torch.autograd.backward(results, [own(x) for x in upstream])
    for x in shared.values():
        dist.all_reduce(x.grad)
    assert_same(list(results), [own(x) for x in expected])
    assert_same([x.grad for x in leaves], [own(x.grad) for x in exact[:3]] + [x.grad.float() for x in exact[3:]])


@on_each_rank
def attention_with_a_window_padding_and_one_kv_head_on_the_kernels(rank):
    i, j, lengths = torch.arange(12)[:, None], torch.arange(12), torch.tensor([10])
    mask = ff.Mask(causal=True, window=(4, None), key_lengths=lengths)
    with on_kernels("attention_fwd"):
        compare_with_textbook(rank, 4, 1, mask, (j <= i) & (j >= i - 4) & (j < 10))


@on_each_rank
def attention_with_documents_across_the_split_and_odd_heads(rank):
    documents = torch.tensor([0] * 3 + [1] * 7 + [2] * 2)
    mask = ff.Mask(cu_seqlens=torch.tensor([0, 3, 10, 12]))
    with ff.backend("torch"):
        compare_with_textbook(rank, 9, 3, mask, documents[:, None] == documents)


@on_each_rank
def cross_attention_with_a_mask_bias_and_sinks_for_each_head(rank):
    keep = torch.rand(2, 3, 4, 10) < 0.7
    with ff.backend("torch"):
        compare_with_textbook(rank, 3, 3, ff.Mask(keep=keep), keep, 2, bias=torch.randn(3, 4, 10), sinks=torch.randn(3))


@on_each_rank
def a_mask_function_counts_heads_across_the_ranks(rank):
    reach = torch.tensor([1, 3, 8])

    def function(b, h, i, j):
        return (i - j).abs() <= reach[h]

    visible = create_mask(function, 1, 3, 12, 12, "cpu")
    with on_kernels("attention_fwd"):
        compare_with_textbook(rank, 3, 3, ff.Mask(function=function), visible)
    with ff.backend("torch"):
        compare_with_textbook(
            rank, 3, 1, ff.Mask(function=create_block_mask(function, 1, 3, 12, 12, "cpu", 4)), visible
        )


@on_each_rank
def ranks_seeded_alike_drop_different_weights(rank):
    q, v = torch.zeros(1, 2, 8, 16, dtype=torch.float16), torch.eye(16).half().chunk(RANKS)[rank].expand(1, 2, 8, 16)
    with on_kernels("attention_fwd"):
        kept = ff.distributed.attention(q, q, v, dropout_p=0.5) > 0
    assert 0.3 < (kept[0, 0] != kept[0, 1]).float().mean() < 0.7
    draws = [torch.zeros(1) for _ in range(RANKS)]
    dist.all_gather(draws, torch.rand(1))
    assert draws[0] == draws[1]


@on_each_rank
def an_uneven_split_is_an_error_on_every_rank(rank):
    x = torch.randn(1, 2, 4 + rank, 16)
    with pytest.raises(ValueError, match="split evenly"):
        ff.distributed.attention(x, x, x)


def loss(model, inputs, rows):
    logits = model(**{name: x[rows] for name, x in inputs.items()}).logits
    return (logits.logsumexp(-1) * inputs["attention_mask"][rows]).sum(1).mean() / 9


def compare_with_one_process(rank, family, wrap, whole=lambda x: x):
    eager, inputs = build(family), text(lengths=[7, 5])
    fused = fused_copy(eager, drop_padding=family == "bert")
    wrapped = wrap(fused)
    loss(wrapped, inputs, [rank]).backward()
    loss(eager, inputs, [0, 1]).backward()
    assert_same([whole(p.grad) for p in fused.parameters()], [p.grad for p in eager.parameters()])


def shard(*kinds):
    def wrap(model):
        mesh = init_device_mesh("cpu", (RANKS,))
        for module in reversed(list(model.base_model.modules())):
            if type(module).__name__ in kinds:
                fully_shard(module, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return wrap


@on_each_rank
def ddp(rank):
    with on_kernels("attention_fwd", "hidden_backward"):
        compare_with_one_process(rank, "bert", DistributedDataParallel)


@on_each_rank
def fsdp_by_layer(rank):
    with on_kernels("attention_fwd", "hidden_backward") as launches:
        compare_with_one_process(rank, "bert", shard("BertLayer"), lambda x: x.full_tensor())
    assert next(x for x in launches if x.name == "attention_fwd").args[0].cu_queries is not None


@on_each_rank
def fsdp_by_linear(rank):
    with ff.backend("torch"):
        compare_with_one_process(rank, "llama", shard("Linear", "LlamaDecoderLayer"), lambda x: x.full_tensor())


def run_rank(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timeout=timedelta(seconds=120), world_size=RANKS, rank=rank
    )
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            check(rank)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / f"{name}.{rank}").write_text(outcome)
    gc.collect()  # freeing a DDP model after its group can hang gloo
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    subprocess.run([sys.executable, "-P", __file__, folder], env=os.environ | settings, check=True, timeout=300)
    return folder


@pytest.mark.interpreter  # the ranks use no GPU, so a machine with one has nothing to add
@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, outcomes):
    results = [(outcomes / f"{name}.{rank}").read_text() for rank in range(RANKS)]
    assert results == ["passed"] * RANKS, "\n".join(results)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "expected"),
    [(32, 8, 4, (1, 2)), (32, 2, 8, (4, 1)), (12, 3, 2, (2, 3)), (3, 3, 2, (1, 2))],
)
def test_kv_heads_are_copied_only_to_keep_ranks_busy(heads, kv_heads, ranks, expected):
    assert _divide_heads(heads, kv_heads, ranks) == expected


def test_a_missing_process_group_is_an_error():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ff.distributed.attention(*torch.randn(3, 1, 2, 4, 16))


if __name__ == "__main__":
    from support import interpreter

    interpreter.install()
    build("bert"), build("llama")  # imported once, before the fork
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
