"""The kernels and the PyTorch path of `ff.linear_attention`, against the plain recurrence in float64."""

import itertools

import pytest
import torch

import fusedformer as ff
from fusedformer.kernels.linear_attention import pytorch
from fusedformer.kernels.linear_attention.api import step_in_cache
from support.judge import DEVICE, DTYPES, check, on_kernels, randn
from support.linear_attention import inputs, recurrence, with_gradients

BF16, FP16 = torch.bfloat16, torch.float16
DOCUMENTS = [0, 5, 5, 69, 140]  # an empty one, one of a whole chunk, and ten tokens past the last
KINDS = {"causal": {}, "no decay": {"decay": 0}, "both ways": {"causal": False}}
KINDS["global"] = {"causal": False, "decay": 0}


def held(kernels=("linear_sweep",), **arguments):
    check(ff.linear_attention, recurrence, kernels, **arguments)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "normalize"), [(torch.float32, True), (BF16, False), (FP16, False)])
def test_each_kind(kind, dtype, normalize):
    held(**inputs(100, dtype, heads=(1, 1), normalize=normalize, **KINDS[kind]))


@pytest.mark.parametrize(("kind", "dtype"), list(zip(KINDS, [FP16, BF16, torch.float32, BF16], strict=True)))
def test_everything_at_once(kind, dtype):
    held(**inputs(150, dtype, heads=(2, 1), state=True, cu=DOCUMENTS, normalize=True, **KINDS[kind]))


@pytest.mark.parametrize(("kind", "cu"), [("causal", None), ("both ways", [0, 9, 775]), ("global", [0, 700, 780])])
def test_a_long_sequence_is_swept_in_segments(kind, cu):
    dtype = torch.float32 if cu is None else FP16
    arguments = inputs(780, dtype, heads=(1, 1), dims=(8, 8), state=True, cu=cu, **{"decay": 0.004} | KINDS[kind])
    held(["linear_scan"], **arguments)


@pytest.mark.parametrize(
    ("heads", "dims", "dtype"),
    [
        ((6, 2), (3, 1), torch.float32),
        ((1, 1), (40, 72), torch.float32),
        ((1, 1), (256, 80), BF16),
        ((1, 1), (136, 40), torch.float32),
    ],
)
def test_heads_and_dims(heads, dims, dtype):
    held(**inputs(70 if heads[0] == 1 else 9, dtype, heads=heads, dims=dims, state=True, normalize=dims[0] < 64))


@pytest.mark.parametrize("shape", [(1, 2, 1), (2, 1, 70)])
def test_the_decay_broadcasts(shape):
    held(**inputs(70, BF16, batch=2) | {"log_decay": (-randn(*shape).abs() / 8).requires_grad_()})


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "state"])
def test_one_input_alone_needs_a_gradient(name):
    arguments = inputs(70, heads=(1, 1), state=True)
    held(**{key: x.detach() if torch.is_tensor(x) and key != name else x for key, x in arguments.items()})


def test_a_loss_on_the_state_alone():
    def of(function):
        return lambda **arguments: function(**arguments)[1]

    check(of(ff.linear_attention), of(recurrence), **inputs(70, heads=(1, 1), state=True))


def steep(arguments):
    """Gentle decays, with a huge one just before them in the same chunk."""
    log_decay = arguments["log_decay"].detach()
    log_decay[..., [0, 70, 127]], log_decay[..., 3:30], log_decay[..., 100] = -torch.inf, -3e4, -30.0
    return arguments | {"log_decay": log_decay.requires_grad_()}


@pytest.mark.parametrize(("dtype", "causal"), [(torch.float32, True), (torch.float32, False), (BF16, True)])
def test_steep_decays(dtype, causal):
    arguments = steep(inputs(140, dtype, heads=(1, 1), state=True, causal=causal))
    held(**arguments)
    gradient = with_gradients(ff.linear_attention, arguments)["log_decay"]
    assert not gradient[arguments["log_decay"] < -200].any()


def test_a_tiny_gradient_of_the_decay_is_not_lost_in_the_others_rounding():
    arguments = inputs(200, BF16, heads=(1, 1))
    arguments["log_decay"] = (arguments["log_decay"].detach() - 15).requires_grad_()
    with on_kernels():
        found = with_gradients(ff.linear_attention, arguments)["log_decay"]
    exact = with_gradients(recurrence, arguments, torch.float64)["log_decay"]
    assert exact.norm() < 1e-3 and (found - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("normalize", [False, True])
def test_float16_survives_a_state_beyond_its_range(normalize):
    arguments = inputs(140, FP16, heads=(1, 1), decay=0, normalize=normalize)
    for name, size in ("q", 100 if normalize else 1e-3), ("k", 100), ("v", 30):
        arguments[name] = (arguments[name].detach().abs() * size).requires_grad_(normalize)
    with on_kernels():
        found = with_gradients(ff.linear_attention, arguments)
    for name, exact in with_gradients(recurrence, arguments, torch.float64).items():
        assert (found[name] - exact).norm() < 0.01 * exact.norm(), name


@pytest.mark.parametrize(("sizes", "scale"), [((300, 300, 1e-3), 1.0), ((30, 30, 30), 2e-8)])
def test_float16_survives_scores_and_scaled_gradients_beyond_its_range(sizes, scale):
    arguments = inputs(70, FP16, heads=(1, 1), decay=0, scale=scale)
    for name, size in zip("qkv", sizes, strict=True):
        arguments[name] = (arguments[name].detach() * size).requires_grad_(scale < 1)
    with on_kernels():
        found = with_gradients(ff.linear_attention, arguments)
    for name, exact in with_gradients(recurrence, arguments, torch.float64).items():
        assert (found[name] - exact).norm() < 0.002 * exact.norm(), name


@pytest.mark.parametrize(
    ("backend", "dtype", "causal"),
    [("triton", FP16, False), ("triton", torch.float32, True), ("torch", torch.float32, True)],
)
def test_a_query_without_weights_leaves_the_other_gradients_alone(backend, dtype, causal):
    """ReLU features have such queries: here all of the last, and the first wherever its key has something."""
    arguments = inputs(9, dtype, heads=(1, 1), decay=0, normalize=True, causal=causal)
    q, k = arguments["q"].data, arguments["k"].data
    q[:, :, 8] = q[:, :, 0, :8] = k[:, :, 0, 8:] = 0
    with ff.backend(backend):
        found = with_gradients(ff.linear_attention, arguments)
    for name, exact in with_gradients(recurrence, arguments, torch.float64).items():
        assert (found[name] - exact).norm() < 20 * torch.finfo(dtype).eps * exact.norm() < 1, name


@pytest.mark.parametrize(
    ("backend", "cu", "kind"),
    [
        ("triton", DOCUMENTS, "causal"),
        ("torch", DOCUMENTS, "global"),
        ("torch", [0, 5, 40, 700, 1290, 1400], "both ways"),
    ],
)
def test_nan_stays_in_its_document(backend, cu, kind):
    arguments = inputs(cu[-1] + 10, BF16, heads=(1, 1), cu=cu, state=True, normalize=True, **KINDS[kind])
    documents = torch.arange(len(cu), device=DEVICE) != len(cu) - 3
    tokens = documents.repeat_interleave(torch.tensor([*cu, cu[-1] + 10], device=DEVICE).diff())
    documents, tokens[cu[-1] :] = documents[:-1], False

    def others(results):
        assert not any(x[:, :, cu[-1] :].any() for name, x in results.items() if name not in ("state", "final"))
        return {name: x[documents] if name in ("state", "final") else x[:, :, tokens] for name, x in results.items()}

    with ff.backend(backend):
        clean = others(with_gradients(ff.linear_attention, arguments))
        for name in {"q", "k", "v", "log_decay"} & arguments.keys():
            arguments[name].data[:, :, ~tokens] = torch.nan
        torch.testing.assert_close(others(with_gradients(ff.linear_attention, arguments)), clean, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("normalize", [False, True])
def test_pieces_and_steps_continue_a_sequence(backend, normalize):
    arguments = inputs(73, batch=2, heads=(2, 1), dims=(12, 40), normalize=normalize, return_state=True)
    outs, state = [], None
    with torch.no_grad(), ff.backend(backend):
        for start, end in itertools.pairwise([0, 1, 70, 70, 71, 72, 73]):
            piece = {name: x[:, :, start:end] if torch.is_tensor(x) else x for name, x in arguments.items()}
            out, state = ff.linear_attention(**piece, state=state)
            outs.append(out)
        torch.testing.assert_close((torch.cat(outs, 2), state), recurrence(**arguments), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_is_one_launch(dtype):
    arguments = inputs(1, dtype, batch=2, heads=(4, 2), dims=(20, 36), state=True, normalize=dtype == BF16)
    with on_kernels() as launches:
        held(["linear_step"], **{name: x.detach() if torch.is_tensor(x) else x for name, x in arguments.items()})
    assert len(launches) == 1


@pytest.mark.parametrize("backend", ["triton", "torch"])
@torch.no_grad()
def test_a_step_in_a_cache_can_be_repeated(backend):
    arguments = inputs(1, batch=2, state=True)
    (out, final), state = recurrence(**arguments), arguments["state"]
    states = torch.full((2, 2, 2, 16, 16), torch.nan, device=DEVICE)
    states[0, 1], states[1, 0] = state
    tensors = [arguments[name] for name in ("q", "k", "v", "log_decay")]
    for _ in range(2):
        with ff.backend(backend):
            torch.testing.assert_close(step_in_cache(*tensors, states, torch.tensor([7, 4], device=DEVICE)), out)
        torch.testing.assert_close(states, torch.stack([final[0], state[0], state[1], final[1]]).view_as(states))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("extras", "cu"), list(itertools.product([False, True], [None, DOCUMENTS])))
def test_pytorch_path(kind, extras, cu):
    arguments = inputs(heads=(2, 1), dims=(4, 3), state=extras, normalize=extras, cu=cu, **KINDS[kind])
    arguments = steep(arguments) if extras and "log_decay" in arguments else arguments
    results = [with_gradients(function, arguments, torch.float64) for function in (ff.linear_attention, recurrence)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("cu", [None, [0, 1100, 2500]])
def test_pytorch_path_over_many_chunks(cu):
    arguments = inputs(2500, heads=(1, 1), dims=(2, 2), decay=0.001, state=True, cu=cu, causal=False)
    with ff.backend("torch"), torch.no_grad():
        exact = recurrence(**{name: x.double() if name in "qkv" else x for name, x in arguments.items()})
        torch.testing.assert_close(ff.linear_attention(**arguments), exact, rtol=1e-4, atol=5e-4, check_dtype=False)


@pytest.mark.parametrize(("decay", "dim"), [(None, 4), (-0.1, 4), (-0.1, 130)])
def test_pytorch_path_in_pieces(decay, dim, monkeypatch):
    monkeypatch.setattr(pytorch, "_CACHED_ELEMENTS", 4096)
    arguments = inputs(heads=(2, 1), dims=(dim, 3), decay=0, state=True, normalize=True)
    arguments["log_decay"] = decay and torch.full((1, 2, 1), decay, device=DEVICE, requires_grad=True)
    results = [with_gradients(function, arguments, torch.float64) for function in (ff.linear_attention, recurrence)]
    torch.testing.assert_close(*results)
