"""Fused models under autocast, gradient scaling, checkpointing, deterministic mode and torch.compile."""

import copy
import importlib
import pkgutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import CompileConfig

import fusedformer as ff
from fusedformer.kernels.attention import api as attention_api
from fusedformer.kernels.common.quantized import Quantized
from fusedformer.kernels.gemm import eight_bit
from fusedformer.kernels.gemm.api import linear_each
from fusedformer.kernels.gemm.operands import Adapted, Adapter
from fusedformer.kernels.linear_attention import pytorch as linear_pytorch
from fusedformer.kernels.loss import api as loss_api
from fusedformer.kernels.rotary.api import rotary_from_tables
from fusedformer.kernels.runtime import custom_op
from support.huggingface import assert_same, build, fused_copy, inputs_for, real_logits, step, text
from support.judge import DEVICE, on_kernels, randn


def distance(result, exact):
    return torch.cat([(result[name] - exact[name]).flatten() for name in exact if name != "logits"]).norm()


def autocast_step(model, inputs, dtype, scaler):
    model.zero_grad()
    with torch.autocast(DEVICE, dtype):
        logits = real_logits(model, inputs)
    scaler.scale(logits.float().logsumexp(-1).mean()).backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    scaler.step(optimizer)
    scaler.update()
    return {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("family", "dtype"), [("bert", torch.float16), ("llama", torch.bfloat16), ("t5", torch.bfloat16)]
)
def test_autocast_with_gradient_scaling_is_as_accurate_as_eager(family, dtype):
    eager, inputs = build(family, **{"dense_act_fn": "gelu_new"} if family == "t5" else {}), inputs_for(family)
    fused = fused_copy(eager, drop_padding=family == "bert")
    exact = step(copy.deepcopy(eager), inputs)
    with on_kernels("attention_fwd", "hidden_backward"):
        result = autocast_step(fused, inputs, dtype, torch.amp.GradScaler(DEVICE, init_scale=256.0))
    expected = autocast_step(eager, inputs, dtype, torch.amp.GradScaler(DEVICE, init_scale=256.0))
    assert {name: x.dtype for name, x in result.items()} == {name: x.dtype for name, x in expected.items()}
    assert distance(result, exact) <= 3 * distance(expected, exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_an_overflow_reaches_the_gradient_scaler():
    fused, scaler = ff.fuse(build("bert"), drop_padding=True), torch.amp.GradScaler(DEVICE, init_scale=2.0**40)
    with on_kernels():
        result = autocast_step(fused, text(), torch.float16, scaler)
    assert scaler.get_scale() == 2.0**39
    assert not result["bert.embeddings.LayerNorm.weight"].isfinite().all()


def seeded_step(model, inputs, **keywords):
    torch.manual_seed(1)
    return step(model, inputs, **keywords)


@pytest.mark.parametrize(("family", "backend"), [("bert", "triton"), ("t5", "torch"), ("gpt2", "torch")])
def test_both_kinds_of_checkpointing_replay_dropout(family, backend):
    changes = {"num_layers": 2, "use_cache": False} if family == "t5" else {"use_cache": False}
    model, inputs = ff.fuse(build(family, **changes), drop_padding=family == "bert").train(), inputs_for(family, "left")
    model = model.half() if backend == "triton" else model
    keywords = {"output_attentions": True} if family == "gpt2" else {}
    with on_kernels() if backend == "triton" else ff.backend("torch"):
        with ff.record_paths() as plain:
            expected = seeded_step(model, inputs, **keywords)
        for reentrant in False, True:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            with ff.record_paths() as repeated:
                assert_same(seeded_step(model, inputs, **keywords), expected)
            assert len(repeated) > len(plain)


@pytest.mark.parametrize("family", ["bert", pytest.param("t5", marks=pytest.mark.gpu), "mixtral"])
def test_deterministic_mode_repeats_to_the_bit(family, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model = ff.fuse(build(family), drop_padding=family == "bert").train().bfloat16()
    inputs = inputs_for(family, length=300 if DEVICE == "cuda" else 9)
    torch.use_deterministic_algorithms(True)
    try:
        with on_kernels():
            first, second = seeded_step(model, inputs), seeded_step(model, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["bert", pytest.param("t5", marks=pytest.mark.gpu), "mixtral"])
def test_compiles_into_one_graph_for_every_length(family):
    torch.compiler.reset()
    eager = build(family, use_cache=False, **{"sliding_window": 4} if family == "mixtral" else {})
    fused = fused_copy(eager, drop_padding=family == "bert")
    fused.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    first, second = inputs_for(family, "left", 11), inputs_for(family, "right", 12)
    with on_kernels("attention_fwd", "hidden_backward"):
        assert_same(step(fused, first), step(eager, first))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(real_logits(fused, second), real_logits(eager, second))


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_generate_compiles_its_step_once_with_a_static_cache(family):
    """On a GPU `generate` does this unasked. It makes the masks outside the compiled forward."""
    torch.compiler.reset()
    graphs = []
    settings = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    settings._compile_all_devices = True
    eager, inputs = build(family), text(side="left")
    with on_kernels("attention_fwd"):
        tokens = fused_copy(eager).generate(
            **inputs, max_new_tokens=4, cache_implementation="static", compile_config=settings
        )
    assert torch.equal(tokens, eager.generate(**inputs, max_new_tokens=4))
    assert 1 <= len(graphs) <= 2  # a sliding cache's position is an int, which becomes dynamic once


@pytest.mark.gpu
def test_inductor_with_autocast_and_checkpointing():
    torch.compiler.reset()
    eager, inputs = build("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).train(), text()
    fused, scaler = fused_copy(eager), torch.amp.GradScaler(DEVICE, enabled=False)
    fused.gradient_checkpointing_enable()
    fused.bert.encoder.compile(fullgraph=True, dynamic=True)
    exact = step(copy.deepcopy(eager), inputs)
    with on_kernels("attention_fwd"):
        result = autocast_step(fused, inputs, torch.float16, scaler)
    assert distance(result, exact) <= 3 * distance(autocast_step(eager, inputs, torch.float16, scaler), exact)


def operators():
    for module in pkgutil.walk_packages(ff.kernels.__path__, "fusedformer.kernels."):
        importlib.import_module(module.name)
    return sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fusedformer::"))


def without_nan(x):
    """Fresh buffers hold NaN. PyTorch cannot replace it in FP8 itself."""
    is_fp8 = x.is_floating_point() and x.element_size() == 1
    return (x.detach().float() if is_fp8 else x.detach()).nan_to_num().to(x.dtype)


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "fusedformer":
            copies = tree_map_only(torch.Tensor, without_nan, args)
            self.calls.setdefault(function.name(), (function, copies))
        return function(*args, **kwargs or {})


@pytest.fixture(scope="module")
def calls():
    """Real arguments for each operator, from one use of everything. A new operator needs a line here."""

    def leaf(*shape):
        return randn(*shape, dtype=torch.float16, grad=True)

    layer = torch.nn.TransformerEncoderLayer(16, 1, 32, batch_first=True, device=DEVICE, dtype=torch.float16)
    in_fp8 = ff.quantize(layer.eval(), "fp8")

    def use_everything():
        q, k, v, x = leaf(1, 1, 5, 16), leaf(1, 1, 5, 16), leaf(1, 1, 5, 16), leaf(6, 16)
        mask, positions = ff.Mask(causal=True, keep=randn(5, 5) > 0), torch.arange(5, device=DEVICE)
        choices = torch.randint(2, (6, 1), device=DEVICE)
        results = [
            ff.attention(q, k, v, mask, bias=leaf(5, 5), relative_bias=leaf(1, 3)),
            ff.add_norm(x, leaf(6, 16), leaf(16), leaf(16)),
            ff.feed_forward(x, leaf(32, 16), leaf(16, 32), b_in=leaf(32)),
            ff.linear(x.float(), leaf(32, 16).float()),
            ff.experts(x, choices, leaf(6, 1), leaf(2, 32, 16), leaf(2, 16, 32)),
            *ff.rotary(q, k, positions, inv_freq=randn(8)),
            *rotary_from_tables(q, k, randn(1, 5, 8), randn(1, 5, 8)),
            ff.attention(q, k, v, ff.Mask(function=lambda b, h, i, j: i % 2 == j % 2)),
            ff.linear_attention(q, k, v, log_decay=-leaf(1, 1, 5).abs()),
            ff.linear_cross_entropy(x, leaf(32, 16), choices[:, 0]),
            ff.linear(x, Adapted(leaf(32, 16), Adapter(leaf(16, 16), leaf(32, 16), 2.0))),
        ]
        with torch.no_grad():
            ff.attention(q, k, v, return_weights=True)
            ff.linear_attention(q[:, :, :1], k[:, :, :1], v[:, :, :1], state=randn(1, 1, 16, 16), return_state=True)
            with ff.backend("torch"):
                ff.linear_attention(q, k, v)
            linear_each(x, [leaf(32, 16), leaf(16, 16)], [None, None])
            eight_bit.widened(Quantized(choices.expand(6, 16).to(torch.int8), randn(6, 1), x.dtype), x.dtype)
            if DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 9):
                in_fp8(randn(1, 5, 16, dtype=torch.float16))
        return sum(result.sum() for result in results)

    with pytest.MonkeyPatch.context() as patch, ff.backend("triton"), FirstCalls() as mode:
        patch.setattr(custom_op, "is_traced", lambda: True)  # Launchers then go through their operators.
        patch.setattr(loss_api, "_FEW_LOGITS", 0)
        use_everything().backward()
        answers = iter([True])  # Only the outer call is exported; the operator runs at a fixed length.
        patch.setattr(linear_pytorch, "_varies", lambda length: next(answers, False))
        for module in custom_op, attention_api, linear_pytorch:  # And whole calls through theirs.
            patch.setattr(module, "is_exporting", lambda: True)
        with torch.no_grad():
            use_everything()
    return mode.calls


@pytest.mark.parametrize("name", operators())
def test_every_operator_passes_opcheck(name, calls, monkeypatch):
    assert name in calls, f"no call in the `calls` fixture reaches {name}"
    allclose = torch.allclose  # The check finds the arguments that were written with this, which takes no FP8.
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    torch.library.opcheck(*calls[name])
