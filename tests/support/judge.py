"""How a kernel's result is judged: against textbook PyTorch in float64, by the textbook's own error."""

from contextlib import contextmanager

import torch

import fusedformer as ff
from fusedformer.kernels.runtime.launch import record_launches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


@contextmanager
def on_kernels(*names):
    """Forbid the fallback, and require a launch of each named kernel (or of any) inside the block."""
    with ff.backend("triton"), record_launches() as launches:
        yield launches
    launched = {launch.name for launch in launches}
    assert launched and launched >= set(names), f"expected {names or 'a kernel'}, launched {launched}"


def assert_accurate(result, textbook, exact, factor=2, label="result"):
    """`result` may be `factor` times as far from `exact` as `textbook` is, plus a rounding floor."""
    assert result.shape == exact.shape and result.dtype == textbook.dtype, label
    finite = exact.isfinite()
    assert torch.equal(result[~finite].double(), exact[~finite]), f"{label}: infinities differ"
    if not finite.any():
        return
    error, baseline = ((x.double() - exact)[finite].abs().max().item() for x in (result, textbook))
    # One unit in the last place of the largest value; in float32 eight, for the GPU's approximate exp2.
    ulps = 8 if result.dtype == torch.float32 else 1
    floor = ulps * torch.finfo(result.dtype).eps * exact[finite].abs().max().item() + 1e-6
    assert error <= factor * baseline + floor, f"{label}: error {error:.3g}, textbook {baseline:.3g}, floor {floor:.3g}"


def _evaluate(function, inputs, upstream):
    outputs = function(**inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.requires_grad}
    if not leaves:
        return outputs, {}
    if not upstream:
        upstream.extend(torch.randn_like(out) for out in outputs)
    seeds = [grad.to(out.dtype) for grad, out in zip(upstream, outputs, strict=True) if out.requires_grad]
    before = [seed.clone() for seed in seeds]
    grads = torch.autograd.grad(
        [out for out in outputs if out.requires_grad], list(leaves.values()), seeds, materialize_grads=True
    )
    assert all(map(torch.equal, seeds, before)), "an upstream gradient was changed"
    return outputs, dict(zip(leaves, grads, strict=True))


def check(function, textbook, kernels=(), **inputs):
    """Hold `function(**inputs)`, and its gradients for inputs that need them, to `textbook(**inputs)`."""
    tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    copies = {name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in tensors.items()}
    doubles = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in tensors.items()}
    upstream = []
    with on_kernels(*kernels):
        outputs, grads = _evaluate(function, inputs, upstream)
    for name, x in tensors.items():
        torch.testing.assert_close(x, copies[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} was changed")
    plain_outputs, plain_grads = _evaluate(textbook, inputs | copies, upstream)
    exact_outputs, exact_grads = _evaluate(textbook, inputs | doubles, upstream)
    for index, results in enumerate(zip(outputs, plain_outputs, exact_outputs, strict=True)):
        assert_accurate(*results, label=f"output {index}")
    for name, grad in grads.items():
        assert_accurate(grad, plain_grads[name], exact_grads[name], factor=3, label=f"gradient of {name}")
