"""`ff.linear_cross_entropy` on the kernels and on PyTorch's operators: values, work, memory and errors."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.benchmarks.offline import launches_of
from fusedformer.kernels.loss import api, chunks, ops
from fusedformer.kernels.loss.problem import Head, Options, Wanted
from fusedformer.kernels.runtime.device import Target, pretend
from fusedformer.kernels.runtime.schema import flatten
from support import judge
from support.graphs import count_syncs
from support.judge import DEVICE, DTYPES, on_kernels, randn
from support.loss import use_small_chunks
from support.memory import PeakMemory
from support.replays import replaying

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KERNELS = "loss_logits", "loss_statistics", "loss_gradient", "loss_product"
replays = pytest.fixture(replaying)
always_in_chunks = pytest.fixture(use_small_chunks, autouse=True)


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    with ff.backend(request.param):
        yield request.param


@pytest.fixture
def no_sync(monkeypatch):
    monkeypatch.setattr(ops, "can_sync", lambda tensor: False)


def textbook(input, linear_weight, target, linear_bias=None, weight=None, softcap=None, **options):
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    result = F.cross_entropy(logits.reshape(-1, len(linear_weight)), target.flatten().long(), weight, **options)
    return result.view(target.shape) if result.dim() else result


def make(tokens=200, width=32, vocabulary=300, dtype=FP32, ignored=0.3, bias=False, class_weights=False):
    target = torch.randint(vocabulary, (tokens,), device=DEVICE)
    target[torch.randperm(tokens)[: round(tokens * ignored)]] = -100
    weight = (randn(vocabulary, width) * 2 * width**-0.5).to(dtype).requires_grad_()
    inputs = {"input": randn(tokens, width, dtype=dtype, grad=True), "linear_weight": weight, "target": target}
    inputs |= {"linear_bias": randn(vocabulary, dtype=dtype, grad=True)} if bias else {}
    return inputs | ({"weight": (3 * torch.rand(vocabulary, device=DEVICE)).to(dtype)} if class_weights else {})


def results(function, inputs, **options):
    loss = function(**inputs, **options)
    leaves = [x for x in inputs.values() if x.requires_grad]
    return [loss.detach(), *torch.autograd.grad(loss, leaves, torch.arange(loss.numel()).cos().view_as(loss).to(loss))]


def check(backend, inputs, **options):
    if backend == "triton":
        return judge.check(ff.linear_cross_entropy, textbook, KERNELS[:3], **inputs, **options)
    doubles = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    found = results(ff.linear_cross_entropy, inputs, **options)
    plain, exact = results(textbook, inputs, **options), results(textbook, doubles, **options)
    for index, three in enumerate(zip(found, plain, exact, strict=True)):
        judge.assert_accurate(*three, factor=3 if index else 2, label=f"result {index}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_values(backend, dtype):
    check(backend, make(dtype=dtype))


@pytest.mark.parametrize(("dtype", "reduction"), [(FP32, "mean"), (BF16, "sum"), (FP16, "none"), (FP32, "none")])
def test_every_option_at_once(backend, dtype, reduction):
    inputs = make(dtype=dtype, vocabulary=203, bias=True, class_weights=True)
    inputs["target"].masked_fill_(inputs["target"] < 0, 7)
    check(backend, inputs, reduction=reduction, label_smoothing=0.2, softcap=3.0, ignore_index=7)


@pytest.mark.interpreter
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_an_odd_vocabulary_and_an_empty_chunk_with_nan_in_all_new_memory(arch, dtype, no_sync):
    inputs = make(tokens=260, vocabulary=131, dtype=dtype, ignored=0.4, bias=True)
    torch.use_deterministic_algorithms(True)  # `empty` then gives NaN.
    try:
        with pretend(Target.of(arch)):
            check("triton", inputs, label_smoothing=0.1)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_rows_of_a_small_vocabulary_are_divided_among_programs(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNKS", 1)
    inputs = make(tokens=300, vocabulary=131, dtype=BF16, ignored=0.1, bias=True)
    check("triton", inputs)
    launches = launches_of(lambda: ff.linear_cross_entropy(**inputs), 90)
    assert [launch.programs for launch in launches if launch.name == "loss_gradient"] == [2 * 3]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_head_with_few_classes_runs_at_once_and_syncs_once(reduction, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(api, "_FEW_LOGITS", 0)
    monkeypatch.setattr(api, "_FEW_GPU_LOGITS", 0)
    monkeypatch.setattr(ops, "loss", None)
    inputs = make(tokens=20, width=32, vocabulary=32)
    with ff.backend("torch"):
        check("torch", inputs, reduction=reduction)
        with count_syncs() as syncs:
            ff.linear_cross_entropy(**inputs, reduction=reduction)
        assert syncs.total() == 1
        inputs["target"][3] = 32
        with pytest.raises(IndexError, match="target 32 is neither"):
            ff.linear_cross_entropy(**inputs)


def test_smoothing_with_no_class_weights(backend):
    check(backend, make(tokens=50), label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", ["input", "linear_weight", "linear_bias"])
def test_some_inputs_are_frozen(backend, trained, reduction):
    inputs = make(tokens=40, vocabulary=100, dtype=BF16, bias=True)
    check(
        backend, {name: x.detach().requires_grad_(name == trained) for name, x in inputs.items()}, reduction=reduction
    )


def test_a_weight_gradient_summed_over_twelve_chunks_is_as_good_as_one_rounding(backend):
    """The logits are exact here, so only the sums err. In bfloat16 they would be twice as far off as the textbook's."""
    inputs = make(tokens=12 * 128, width=16, vocabulary=16, dtype=BF16, ignored=0)
    inputs["input"] = (inputs["input"].detach() + 2) * torch.logspace(-6, 6, 16, base=8, device=DEVICE).to(BF16)
    inputs["linear_weight"] = torch.zeros_like(inputs["linear_weight"], requires_grad=True)
    inputs["target"] %= 4
    exact = results(textbook, {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()})[1]
    found, plain = (results(function, inputs)[1] for function in (ff.linear_cross_entropy, textbook))
    error, baseline = (((x - exact) / exact).square().mean().sqrt() for x in (found, plain))
    assert error < 1.3 * baseline


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_huge_logits_and_classes_that_a_bias_hides(backend, dtype):
    inputs = make(tokens=40, dtype=dtype, bias=True)
    with torch.no_grad():
        inputs["input"] *= 300
        inputs["linear_bias"][:140] = -math.inf
        inputs["target"] = torch.randint(140, 300, (40,), device=DEVICE)
    check(backend, inputs)


def test_a_scaled_float16_loss_keeps_small_gradients_and_reports_overflow(backend):
    inputs = make(tokens=60, dtype=FP16)
    leaves = inputs["input"], inputs["linear_weight"]
    with torch.autocast(DEVICE, FP16):
        found, plain = (torch.autograd.grad(f(**inputs) * 4096, leaves) for f in (ff.linear_cross_entropy, textbook))
        torch.testing.assert_close(found, plain, rtol=1e-2, atol=0.3)
        overflown = torch.autograd.grad(ff.linear_cross_entropy(**inputs) * 2.0**30, leaves)
    assert not any(x.isfinite().all() for x in overflown)


def test_autocast_with_float32_weights(backend):
    inputs = make(bias=True)
    exact = results(textbook, {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()})
    with torch.autocast(DEVICE, BF16):
        found, plain = results(ff.linear_cross_entropy, inputs), results(textbook, inputs)
    for three in zip(found, plain, exact, strict=True):
        judge.assert_accurate(*three)


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 32), (FP16, 23), (FP32, 23)])
def test_layouts(backend, dtype, width):
    inputs = make(tokens=30, width=width, vocabulary=80, dtype=dtype, bias=True)
    strided = {name: torch.stack([x.detach()] * 2, -1)[..., 1] for name, x in inputs.items()}
    strided["linear_weight"] = inputs["linear_weight"].detach().T.contiguous().T
    strided["input"], strided["target"] = strided["input"].unflatten(0, (5, 6)), strided["target"].view(5, 6).int()
    check(backend, {name: x.requires_grad_(x.is_floating_point()) for name, x in strided.items()}, reduction="none")


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_no_sync_gives_the_same_and_ignored_rows_are_never_read(backend, dtype, monkeypatch):
    inputs = make(tokens=300, vocabulary=100, dtype=dtype, ignored=0.8, bias=True)
    expected = results(ff.linear_cross_entropy, inputs)
    with torch.no_grad():
        inputs["input"][inputs["target"] < 0] = math.nan
    assert all(map(torch.equal, results(ff.linear_cross_entropy, inputs), expected))  # It also repeats to the bit.
    monkeypatch.setattr(ops, "can_sync", lambda tensor: False)
    torch.testing.assert_close(results(ff.linear_cross_entropy, inputs), expected)


@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.parametrize("tokens", [0, 20])
def test_no_labels(backend, tokens, syncs, request):
    syncs or request.getfixturevalue("no_sync")
    inputs = make(tokens=tokens, vocabulary=50, dtype=BF16, ignored=1, bias=True)
    for reduction in api.REDUCTIONS:
        found, plain = (results(f, inputs, reduction=reduction) for f in (ff.linear_cross_entropy, textbook))
        torch.testing.assert_close(found, plain, rtol=0, atol=0, equal_nan=True)


def work_of(inputs, backend, **options):
    if backend == "torch":
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            results(ff.linear_cross_entropy, inputs, **options)
        return counter.get_total_flops() / 2
    from support.interpreter import count_dot_work

    with count_dot_work() as work:
        results(ff.linear_cross_entropy, inputs, **options)
    return work.total


@pytest.mark.interpreter
@pytest.mark.parametrize("syncs", [True, False])
def test_three_products_and_none_for_ignored_labels_or_a_frozen_head(backend, syncs, request):
    syncs or request.getfixturevalue("no_sync")
    sizes, product = {"tokens": 768, "width": 256, "vocabulary": 256, "dtype": BF16}, 768 * 256 * 256
    assert work_of(make(**sizes, ignored=0), backend) == 3 * product
    inputs = make(**sizes, ignored=0.85)
    work = work_of(inputs, backend)
    assert 0 < work <= 0.25 * 3 * product
    inputs["linear_weight"].requires_grad_(False)
    assert work_of(inputs, backend) == work_of(inputs, backend, reduction="none") == work * 2 / 3


@pytest.mark.counts_calls
@pytest.mark.parametrize("path", ["triton", "torch"])
def test_the_peak_with_its_gradients_is_under_a_quarter_of_the_logits(path):
    """At the benchmark's size, on shapes alone."""
    x, weight = (torch.empty(rows, 2048, dtype=BF16, device="meta", requires_grad=True) for rows in (16384, 128256))
    labels, memory = torch.empty(16384, dtype=torch.int64, device="meta"), PeakMemory()

    def step():
        with memory, ff.backend(path), pytest.MonkeyPatch.context() as patch:
            patch.setattr("fusedformer.kernels.loss.launcher.launch", lambda *_, **__: None)  # A record holds tensors.
            patch.setattr("fusedformer.kernels.gemm.launcher.launch", lambda *_, **__: None)
            torch.autograd.grad(ff.linear_cross_entropy(x, weight, labels), (x, weight))

    launches_of(step, 90)
    assert x.nbytes + weight.nbytes < memory.peak < 16384 * 128256 * 2 / 4


@pytest.mark.parametrize("label", [-1, 300, 2**40])
def test_a_label_out_of_range_is_an_error(backend, label):
    inputs = make()
    inputs["target"][5] = label
    with pytest.raises(IndexError, match=rf"target {label} is neither in \[0, 300\)"):
        ff.linear_cross_entropy(**inputs)


@pytest.mark.interpreter  # On a GPU the assert would end the process's context.
@pytest.mark.parametrize("label", [-1, 300])
def test_it_is_one_with_no_sync_too(backend, label, no_sync):
    inputs = make()
    inputs["target"][5] = label
    with pytest.raises(RuntimeError, match="out of bounds"):
        ff.linear_cross_entropy(**inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"reduction": "batchmean"}, ValueError, "reduction must be"),
        (lambda x: {"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        (lambda x: {"softcap": 0}, ValueError, "softcap"),
        (lambda x: {"target": x["target"][1:]}, ValueError, "target must have shape"),
        (lambda x: {"target": x["target"] > 0}, TypeError, "target must hold"),
        (lambda x: {"linear_weight": x["linear_weight"].T}, ValueError, "linear_weight must have shape"),
        (lambda x: {"linear_weight": x["linear_weight"].half()}, TypeError, "linear_weight must be"),
        (lambda x: {"linear_bias": randn(3)}, ValueError, "linear_bias must have shape"),
        (lambda x: {"weight": randn(300, grad=True)}, ValueError, "gets no gradient"),
    ],
)
def test_bad_arguments(change, error, message):
    inputs = make()
    with pytest.raises(error, match=message):
        ff.linear_cross_entropy(**inputs | change(inputs))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="PyTorch has it from 2.13")
@pytest.mark.parametrize("few", [False, True])
def test_every_form_that_pytorch_takes(few, monkeypatch):
    monkeypatch.setattr(api, "_has_few_logits", lambda head, labels: few)
    x, weight, labels = randn(6, 8).double(), randn(5, 8).double(), torch.tensor([0, 4, -100, 2, 2, 1], device=DEVICE)
    forms = [(x, weight, labels), (x[0], weight, labels[0]), (x, weight, randn(6, 5).double().softmax(1))]
    forms += [(x, randn(5, 3, 8).double(), labels[:, None].repeat(1, 3)), (x[0], weight, forms[2][2][0])]
    for form in forms:
        for reduction in api.REDUCTIONS:
            options = {"reduction": reduction, "label_smoothing": 0.1, "weight": weight[:, 0].abs()}
            torch.testing.assert_close(
                ff.linear_cross_entropy(*form, **options), F.linear_cross_entropy(*form, **options)
            )


def test_a_second_backward_checkpointing_and_second_derivatives(backend):
    inputs = make(tokens=20, vocabulary=50, bias=True)
    leaves = [x for x in inputs.values() if x.requires_grad]
    expected = torch.autograd.grad(textbook(**inputs), leaves)
    loss = ff.linear_cross_entropy(**inputs)
    gradients = [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
    gradients.append(torch.autograd.grad(checkpoint(ff.linear_cross_entropy, **inputs, use_reentrant=False), leaves))
    torch.testing.assert_close(gradients, [expected] * 3)

    def penalty(function):
        first = torch.autograd.grad(function(**inputs, softcap=4.0), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    torch.testing.assert_close(penalty(ff.linear_cross_entropy), penalty(textbook))


def test_a_checkpoint_holds_no_gradients_until_its_backward():
    """So a loss that is checkpointed piece by piece does not hold the weight's gradient once for each piece."""
    inputs, memory = make(tokens=8, width=64, vocabulary=1000), PeakMemory()
    with ff.backend("torch"), memory:
        losses = [checkpoint(ff.linear_cross_entropy, **inputs, use_reentrant=False) for _ in range(4)]
    assert losses[0].requires_grad and memory.peak < inputs["linear_weight"].nbytes


@pytest.mark.parametrize(("vocabulary", "rows"), [(256, 65536), (32000, 4096), (128256, 4096)])
def test_on_a_gpu_a_small_vocabulary_takes_few_chunks(vocabulary, rows, monkeypatch):
    monkeypatch.undo()
    assert chunks._chunk_rows(SimpleNamespace(shape=(2**20, 512), is_cuda=True), vocabulary) == rows


def test_torch_func_takes_the_textbook():
    x, weight, target = make(tokens=20, vocabulary=50).values()
    torch.testing.assert_close(*(torch.func.grad(f)(x, weight, target) for f in (ff.linear_cross_entropy, textbook)))


@pytest.mark.parametrize(("reduction", "dtype"), [("mean", BF16), ("none", FP32)])
def test_one_compiled_graph_serves_every_length(backend, reduction, dtype):
    torch.compiler.reset()
    compiled = torch.compile(ff.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 40, 150:
        inputs = make(tokens=tokens, vocabulary=50, dtype=dtype, bias=True)
        launching = on_kernels(*KERNELS) if backend == "triton" else nullcontext()
        with torch._dynamo.config.patch(error_on_recompile=tokens > 40), launching:
            found = results(compiled, inputs, reduction=reduction, softcap=9.0)
        torch.testing.assert_close(found, results(ff.linear_cross_entropy, inputs, reduction=reduction, softcap=9.0))


def test_an_exported_program_is_differentiable(backend):
    class Loss(torch.nn.Module):
        def forward(self, input, linear_weight, target):
            return ff.linear_cross_entropy(input, linear_weight, target)

    inputs, tokens = make(tokens=20, vocabulary=50), {0: torch.export.Dim("tokens", max=9999)}
    program = torch.export.export(
        Loss(), (), inputs, dynamic_shapes=dict(zip(inputs, (tokens, None, tokens), strict=True))
    )
    assert ("fusedformer" in program.graph_module.code) == (backend == "triton")
    inputs = make(tokens=33, vocabulary=50)
    torch.testing.assert_close(results(program.module(), inputs), results(textbook, inputs))


def test_a_replay_follows_new_labels(replays):
    for ignored in 0.3, 0.1:
        inputs = make(dtype=BF16, vocabulary=50, ignored=ignored)
        with ff.backend("triton"):
            found = results(ff.linear_cross_entropy, inputs)
    assert len(replays) == 1
    with on_kernels():
        assert all(map(torch.equal, found, results(ff.linear_cross_entropy, inputs)))


def test_the_operator_passes_opcheck():
    x, weight, labels = (tensor.detach() for tensor in make(tokens=20, vocabulary=50, dtype=BF16).values())
    arguments = x, Head(weight), labels, torch.ones(20, device=DEVICE), Options(BF16), Wanted(True, True)
    torch.library.opcheck(torch.ops.fusedformer.loss_chunks, flatten((*arguments, chunks.Path(True, None))))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_labels():
    inputs = make(tokens=3000, width=256, vocabulary=5003, dtype=BF16)
    upstream, graph, stream = torch.ones((), dtype=BF16, device=DEVICE), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        loss = ff.linear_cross_entropy(**inputs)
        return loss.detach(), *torch.autograd.grad(loss, (inputs["input"], inputs["linear_weight"]), upstream)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    inputs["target"][::2] = -100
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=2e-2, atol=1e-5)
