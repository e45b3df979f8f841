"""Export, ONNX, selective checkpointing and second derivatives: whatever follows a model's operators."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import fusedformer as ff
from support.huggingface import assert_same, build, fused_copy, inputs_for, real_logits, step
from support.judge import DEVICE, on_kernels

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

CASES = ["bert", "bert-dropping", "llama", "gpt2", "t5"]


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(**inputs).logits


def models_of(case):
    """The family, a fused model, and its eager self."""
    family, _, dropping = case.partition("-")
    eager = build(family, use_cache=False)
    return family, fused_copy(eager, drop_padding=bool(dropping)), eager


def dynamic(inputs):
    """Named dimensions, for which export refuses to narrow the range. `Dim.DYNAMIC` would allow that."""
    batch, source, target = Dim("batch", max=64), Dim("source", max=500), Dim("target", max=500)
    return ({name: {0: batch, 1: target if "decoder" in name else source} for name in inputs},)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", [*CASES, "mixtral"])
def test_export_keeps_the_kernels_and_serves_other_lengths(case, strict):
    family, fused, eager = models_of(case)
    example = inputs_for(family)
    with ff.backend("triton"):
        program = torch.export.export(Logits(fused), (example,), dynamic_shapes=dynamic(example), strict=strict)
    operators = {str(node.target) for node in program.graph.nodes}
    assert "fusedformer.attention.default" in operators
    assert "fusedformer.feed_forward.default" in operators or family == "mixtral"
    longer = inputs_for(family, "left", 13)
    for inputs in longer, {name: x[:1, :1] for name, x in longer.items()}:
        with torch.no_grad(), on_kernels("hidden_forward"):
            assert_same(program.module()(inputs), eager(**inputs).logits)


@pytest.mark.parametrize(("case", "dynamo"), [*((case, False) for case in CASES), ("bert-dropping", True)])
def test_onnx_serves_other_lengths(case, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    family, fused, eager = models_of(case)
    example, file = inputs_for(family), str(tmp_path / "model.onnx")
    axes = {name: {0: "batch", 1: "target" if "decoder" in name else "source"} for name in example}
    shapes = {"dynamic_shapes": dynamic(example)} if dynamo else {"dynamic_axes": axes}
    args = (example, {})  # The exporters take a last argument that is a dict for the keywords.
    torch.onnx.export(Logits(fused).eval(), args, file, input_names=list(example), dynamo=dynamo, **shapes)
    inputs = inputs_for(family, "left", 13)
    session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {name: x.cpu().numpy() for name, x in inputs.items()})
    assert_same(torch.from_numpy(logits).to(DEVICE), eager(**inputs).logits)


@pytest.mark.parametrize("case", CASES[1:])
def test_a_checkpointing_policy_can_save_attention(case):
    """With the model's dropout, which the repeated forward has to draw again."""
    family, fused, _ = models_of(case)
    inputs, results, launched = inputs_for(family), [], []

    def policy(context, op, *args, **keywords):
        saves = "fusedformer.attention" in str(op) or op is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    for _ in range(2):
        torch.manual_seed(1)
        with on_kernels("attention_fwd") as launches:
            results.append(step(fused.train(), inputs))
        launched.append([launch.name for launch in launches])
        fused.gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(policy)}
        )
    assert_same(*results)
    assert launched[1].count("attention_fwd") == launched[0].count("attention_fwd")
    assert launched[1].count("hidden_forward") > launched[0].count("hidden_forward")


@pytest.mark.parametrize("case", CASES)
def test_a_hessian_vector_product(case):
    family, fused, eager = models_of(case)
    inputs = inputs_for(family, "left")

    def product(model):
        weights = list(model.parameters())
        grads = torch.autograd.grad(real_logits(model, inputs).logsumexp(-1).mean(), weights, create_graph=True)
        return torch.autograd.grad(grads, weights, [0.1 * weight.detach().sin() for weight in weights])

    with on_kernels("attention_fwd", "hidden_forward"):
        result = product(fused)
    assert_same(result, product(eager))


def test_per_sample_gradients_of_experts():
    stock = build("mixtral", use_cache=False, experts_implementation="batched_mm")
    weights, samples = dict(stock.named_parameters()), {name: x[:, None] for name, x in inputs_for("mixtral").items()}

    def gradients(model):
        def loss(weights, inputs):
            return torch.func.functional_call(model, weights, (), inputs).logits.logsumexp(-1).mean()

        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, samples)

    assert_same(gradients(fused_copy(stock)), gradients(stock))
