"""`ff.linear_attention` among the rest of PyTorch, its errors, and how its work grows."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.benchmarks.offline import launches_of
from support.judge import DEVICE, on_kernels, randn
from support.linear_attention import inputs, recurrence, with_gradients

BF16 = torch.bfloat16
BACKENDS = ["triton", "torch"]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_any_strides_give_the_same_bits():
    arguments = inputs(70, BF16, heads=(2, 1), state=True, cu=[0, 70])
    odd = dict(arguments)
    for name in "q", "k", "v", "log_decay", "state", "cu_seqlens":
        x = arguments[name].detach()
        odd[name] = torch.stack([x, x], -1)[..., 1].requires_grad_(x.is_floating_point())
    with on_kernels():
        assert_same(with_gradients(ff.linear_attention, odd), with_gradients(ff.linear_attention, arguments))


@pytest.mark.parametrize("length", [1, 3])
def test_offsets_beyond_int32(length):
    room = torch.empty(2**31 + 64, dtype=BF16, device=DEVICE)  # Only its ends are touched.
    k = room.as_strided((3, 1, length, 16), (2**30, 16, 16, 1)).copy_(randn(3, 1, length, 16))
    with on_kernels():
        assert_same(ff.linear_attention(k, k, k), ff.linear_attention(*[k.contiguous()] * 3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_merging_heads_needs_no_copy(backend):
    with ff.backend(backend):
        assert ff.linear_attention(**inputs(9)).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast_casts_q_k_and_v_alone(backend):
    arguments = inputs(9, state=True)
    with ff.backend(backend):
        expected = ff.linear_attention(**arguments | {name: arguments[name].bfloat16() for name in "qkv"})
        with torch.autocast(DEVICE, BF16):
            found = ff.linear_attention(**arguments)
    assert_same(found, expected)
    assert [x.dtype for x in found] == [BF16, torch.float32]


@pytest.mark.parametrize(("backend", "cu"), [("triton", None), ("triton", [0, 4, 8]), ("torch", [0, 4, 8])])
def test_compiles_whole(backend, cu, monkeypatch):
    monkeypatch.undo()  # PyTorch 2.11 cannot trace the poisoned allocations.
    torch.compiler.reset()
    compiled = torch.compile(ff.linear_attention, fullgraph=True, backend="aot_eager", dynamic=cu is None)
    with ff.backend(backend):
        arguments = inputs(9, heads=(2, 1), state=True, normalize=True, cu=cu)
        torch.testing.assert_close(with_gradients(compiled, arguments), with_gradients(ff.linear_attention, arguments))
        if cu is None:
            with torch.no_grad():
                arguments = inputs(1, state=True)
                assert_same(compiled(**arguments), ff.linear_attention(**arguments))


def test_lengths_share_a_graph_on_pytorch_path(monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        ff.linear_attention, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    with ff.backend("torch"), torch.no_grad():
        for length in 1100, 1120, 1520, 1536:  # Neither, either or both of the chunks and their groups come out even.
            arguments = inputs(length, return_state=True)
            torch.testing.assert_close(compiled(**arguments), ff.linear_attention(**arguments), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_exported_program_takes_any_length(backend):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return ff.linear_attention(x, x, x, log_decay=-x[..., 0].abs())

    with ff.backend(backend):
        lengths = [{2: torch.export.Dim("length", max=2**20)}]
        program = torch.export.export(Attend(), (randn(1, 2, 9, 16),), dynamic_shapes=lengths).module()
        arguments = {"x": randn(1, 2, 70, 16, grad=True)}
        torch.testing.assert_close(with_gradients(lambda x: program(x), arguments), with_gradients(Attend(), arguments))


def test_checkpointing():
    def checkpointed(**arguments):
        return checkpoint(ff.linear_attention, use_reentrant=False, **arguments)

    arguments = inputs(9, state=True, normalize=True)
    with on_kernels():
        assert_same(with_gradients(checkpointed, arguments), with_gradients(ff.linear_attention, arguments))


def test_second_derivatives():
    def penalty(function):
        def call(**arguments):
            out, final = function(**arguments)
            gradients = torch.autograd.grad(out.square().sum() + final.sum(), arguments["k"], create_graph=True)
            return gradients[0].square()

        return call

    arguments = inputs(9, heads=(2, 1), state=True)
    with on_kernels():
        found = with_gradients(penalty(ff.linear_attention), arguments)
    for name, exact in with_gradients(penalty(recurrence), arguments, torch.float64).items():
        assert (found[name] - exact).norm() < 1e-5 * exact.norm(), name


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"length": 0}, {"length": 0, "cu": [0, 0]}, {"cu": [0]}, {"dims": (0, 4)}, {"dims": (4, 0)}]
)
def test_empty_inputs(sizes):
    arguments = inputs(**{"length": 70, "state": True, "normalize": True} | sizes)
    out, final = ff.linear_attention(**arguments)
    assert out.shape == arguments["v"].shape and not out.any() and final.shape == arguments["state"].shape
    assert arguments["q"].shape[2] or torch.equal(final, arguments["state"])
    (out.sum() + final.sum()).backward()
    assert all(arguments[name].grad is not None for name in ("q", "k", "v", "log_decay", "state"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lone_tokens_decay_has_a_gradient_of_zeros(backend):
    with ff.backend(backend):
        assert not with_gradients(ff.linear_attention, inputs(1, heads=(1, 1)))["log_decay"].any()


def test_wide_heads_go_to_pytorch():
    with ff.record_paths() as paths:
        ff.linear_attention(**inputs(3, dims=(8, 264)))
    assert paths == [("linear_attention", "torch", "the kernels take head dims up to 256")]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"q": randn(1, 2, 3, 16)}, ValueError, "q's length of 3"),
        (lambda: {"q": randn(1, 3, 9, 16)}, ValueError, "multiple"),
        (lambda: {"log_decay": randn(1, 9, 2)}, ValueError, r"broadcast to \[1, 2, 9\]"),
        (lambda: {"log_decay": randn(9)}, ValueError, "three axes"),
        (lambda: {"log_decay": -0.1}, TypeError, "log_decay must be a floating-point tensor"),
        (lambda: {"state": randn(1, 2, 16, 16), "normalize": True}, ValueError, r"state must .*\[1, 2, 16, 17\]"),
        (lambda: {"cu_seqlens": torch.tensor([0, 10])}, ValueError, "past the length"),
        (lambda: {"cu_seqlens": torch.tensor([0, 5, 4])}, ValueError, "never decrease"),
        (lambda: {"scale": randn(1, grad=True)}, TypeError, "scale gets no gradient"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ff.linear_attention(**inputs(9) | change())


def training_step(batch, heads, length, documents=0):
    x = torch.empty(batch, heads, length, 64, dtype=BF16, device="meta", requires_grad=True)
    cu = torch.empty(documents + 1, dtype=torch.int32, device="meta") if documents else None
    out = ff.linear_attention(x, x, x, log_decay=x[..., 0], cu_seqlens=cu)
    out.backward(torch.empty_like(out))


@pytest.mark.parametrize("heads", [1, 4, 16])
def test_one_long_sequence_fills_the_gpu(heads):
    sweeps = [each for each in launches_of(lambda: training_step(1, heads, 2**16), 90) if each.name == "linear_sweep"]
    assert len(sweeps) == 6 and all(132 < each.programs <= 264 for each in sweeps)


def test_many_sequences_need_no_segments():
    names = [each.name for each in launches_of(lambda: training_step(32, 16, 4096), 90)]
    assert names.count("linear_sweep") == 4 and "linear_scan" not in names


def test_short_documents_hold_no_states():
    def largest(documents):
        launches = launches_of(lambda: training_step(1, 4, 2**16, documents), 90)
        held = [x for each in launches if each.name == "linear_sweep" for x in (*each.args[1], each.args[4].history)]
        return max(x.numel() for x in held if x is not None)

    assert largest(10_000) == largest(1)


def test_pytorch_work_is_linear_in_length():
    def flops(length):
        with ff.backend("torch"), FlopCounterMode(display=False) as counter:
            training_step(1, 1, length)
        return counter.get_total_flops()

    assert flops(2**17) < 16.1 * flops(2**13)
