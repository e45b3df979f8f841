from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedformer as ff
from support.judge import DEVICE, DTYPES, assert_accurate, check, on_kernels, randn

BACKENDS = ["triton", "torch"]


def frequencies(pairs):
    return 10000 ** -(torch.arange(pairs, device=DEVICE) / pairs)


def indices(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def textbook(q, k, positions, inv_freq):
    """Each pair as a complex number, turned by an exact angle and rounded once."""
    angles = positions.expand(q.shape[0], -1)[:, None, :, None].double() * inv_freq.double()
    turn, pairs = torch.polar(torch.ones_like(angles), angles), len(inv_freq)

    def rotate(x):
        z = torch.complex(x[..., :pairs].double(), x[..., pairs : 2 * pairs].double()) * turn
        return torch.cat([z.real.to(x.dtype), z.imag.to(x.dtype), x[..., 2 * pairs :]], -1)

    return rotate(q), rotate(k)


def projection(batch, length, heads, kv_heads, dim, dtype=torch.float32):
    """q, k and v as slices of one matrix product's result."""
    fused = randn(batch, length, heads + 2 * kv_heads, dim, dtype=dtype)
    return fused.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.counts_calls
def test_grouped_slices_of_one_projection_far_into_a_sequence(dtype):
    q, k, _ = (x.requires_grad_() for x in projection(2, 3, 40, 8, 128, dtype))
    positions = indices([[0, 1, 131071], [4097, 1_000_000, 77]])
    with on_kernels() as launches:
        check(ff.rotary, textbook, q=q, k=k, positions=positions, inv_freq=frequencies(64))
        assert ff.rotary(q, k, positions, inv_freq=frequencies(64))[0].transpose(1, 2).is_contiguous()
    assert len(launches) == 3  # one for each forward, and one for the backward


@settings(max_examples=20 if DEVICE == "cpu" else 8)
@given(st.data())
def test_any_combination(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    batch, length, dim, dtype = draw(2, 1), draw(3, 1), draw(64, 2, 7, 80), draw(*DTYPES)

    def heads(count):
        order = data.draw(st.permutations(range(4)))
        x = randn(batch, count, length, dim, dtype=dtype).permute(order).contiguous()
        return x.permute([order.index(axis) for axis in range(4)]).requires_grad_(draw(True, False))

    shape = draw((batch, length), (1, length), (length,))
    positions = torch.randint(5000, (*shape, 2), dtype=draw(torch.int32, torch.int64), device=DEVICE)[..., 0]
    q, k, pairs = heads(draw(1, 6)), heads(draw(1, 3)), draw(dim // 2, max(dim // 4, 1))
    used = slice(0 if q.requires_grad or not k.requires_grad else 1, 2 if k.requires_grad else 1)
    fused, plain = (lambda f=f, **inputs: f(**inputs)[used] for f in (ff.rotary, textbook))
    check(fused, plain, q=q, k=k, positions=positions, inv_freq=frequencies(pairs))


def test_the_pytorch_path_is_as_accurate():
    q, k, _ = projection(1, 3, 4, 2, 24)
    positions, inv_freq = indices([5, 131071, 0]), frequencies(8)
    with ff.backend("torch"):
        results = ff.rotary(q, k, positions, inv_freq=inv_freq)
    exact = textbook(q.double(), k.double(), positions, inv_freq)
    for triple in zip(results, textbook(q, k, positions, inv_freq), exact, strict=True):
        assert_accurate(*triple)


def test_trainable_frequencies_go_to_pytorch():
    q, k, _ = projection(1, 2, 2, 1, 8)
    inv_freq = frequencies(4).requires_grad_()
    with ff.record_paths() as paths:
        ff.rotary(q, k, indices([1, 2]), inv_freq=inv_freq)[0].sum().backward()
    assert [path.backend for path in paths] == ["torch"] and inv_freq.grad.abs().min() > 0


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(axis):
    shape, strides = [1, 1, 1, 3], [1, 1, 1, 1]
    shape[axis], strides[axis] = 3, 2**30
    dense = randn(*shape, dtype=torch.float16)
    view = torch.empty(2**31 + 8, dtype=torch.float16, device=DEVICE).as_strided(shape, strides).copy_(dense)
    rotary = partial(ff.rotary, positions=indices([1, 2, 3][: shape[2]]), inv_freq=frequencies(1))
    with on_kernels():
        assert all(map(torch.equal, rotary(view, view), rotary(dense, dense)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rotated", [True, False])
@pytest.mark.parametrize(
    ("positions", "sequences"),
    [
        ([[2, 3, 4], [-1, 0, 1]], None),  # a slot past the end, and left padding
        ([[0, 1, 0, 3, 2, 2]], [1, 1, 0, 0, 2, -1]),  # packed tokens, two of them for rows that do not exist
        ([[4], [-5]], None),  # nothing fits
        ([[1, 2, 3], [0, 1, 2]], None),  # everything fits
        ([[0, 1, 0, 3]], [1, 1, 0, 0]),
    ],
)
def test_the_cache_gets_exactly_the_tokens_that_fit(backend, rotated, positions, sequences):
    positions, inv_freq = indices(positions), frequencies(6) if rotated else None
    q, k, v = projection(*positions.shape, 6, 2, 16)
    v = v[..., :10]
    buffers = [randn(4, 6, 2, dim) for dim in (16, 10)]  # each cache has a margin that must stay as it is
    expected = [buffer.clone() for buffer in buffers]
    k_cache, v_cache = (buffer[1:3, 1:5].transpose(1, 2) for buffer in buffers)
    with ff.backend(backend):
        rows = sequences and indices(sequences)
        results = ff.rotary_into_cache(q, k, v, positions, k_cache, v_cache, inv_freq=inv_freq, sequences=rows)

    new_q, new_k = textbook(q, k, positions, inv_freq) if rotated else (q, k)
    for batch, slots in enumerate(positions.tolist()):
        for token, slot in enumerate(slots):
            row = sequences[token] if sequences else batch
            if row in range(2) and slot in range(4):
                expected[0][1 + row, 1 + slot], expected[1][1 + row, 1 + slot] = (
                    new_k[batch, :, token],
                    v[batch, :, token],
                )
    torch.testing.assert_close([*results, *buffers], [new_q, new_k, *expected])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_no_tokens(backend, batch, length):
    q, k, v = projection(batch, length, 2, 1, 8)
    caches = torch.zeros(2, batch, 1, 4, 8, device=DEVICE)
    with ff.backend(backend):
        results = ff.rotary_into_cache(q, k, v, indices([0] * length), *caches, inv_freq=frequencies(4))
    assert [x.shape for x in results] == [q.shape, k.shape] and not caches.any()


def test_torch_compile_with_dynamic_shapes():
    compile = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    rotary, into_cache, inv_freq = compile(ff.rotary), compile(ff.rotary_into_cache), frequencies(4)
    for length in (3, 5):
        q, k, v = (randn(2, heads, length, 8) for heads in (4, 2, 2))
        positions, (k_cache, v_cache) = indices(range(length)), (randn(2, 2, 7, 8) for _ in range(2))
        with on_kernels():
            _, new_k = into_cache(q, k, v, positions, k_cache, v_cache, inv_freq=inv_freq)
        assert torch.equal(k_cache[:, :, :length], new_k) and torch.equal(v_cache[:, :, :length], v)
        check(rotary, textbook, q=q.requires_grad_(), k=k.requires_grad_(), positions=positions, inv_freq=inv_freq)
    twice = compile(lambda x: ff.rotary(x, x, positions, inv_freq=inv_freq))
    check(twice, lambda x: textbook(x, x, positions, inv_freq), x=q)


def test_the_operator_passes_opcheck():
    q, k, v, q_out, k_out, k_cache, v_cache = (randn(1, 2, 2, 8) for _ in range(7))
    arguments = (q, k, v, indices([1, 0]), frequencies(4), None, None, False, None, q_out, k_out, k_cache, v_cache)
    torch.library.opcheck(torch.ops.fusedformer.rotate, (*arguments, None, False, False))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", torch.ones(2, 3, 8)),
        ("k", torch.ones(2, 1, 4, 8)),
        ("k", torch.ones(2, 1, 3, 8).half()),
        ("v", torch.ones(2, 2, 3, 8)),
        ("positions", torch.ones(3)),
        ("positions", torch.ones(3, 3).long()),
        ("positions", torch.ones(3, device="meta").long()),
        ("inv_freq", torch.ones(5)),
        ("k_cache", torch.ones(1, 1, 3, 8)),
        ("v_cache", torch.ones(2, 1, 2, 8)),
        ("sequences", [0, 0, 0]),
    ],
)
def test_bad_arguments_are_named(name, value):
    good = {each: torch.ones(2, 1, 3, 8) for each in ("q", "k", "v", "k_cache", "v_cache")}
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        ff.rotary_into_cache(**good | {"positions": torch.arange(3), "inv_freq": torch.ones(4), name: value})


def test_the_cache_form_refuses_gradients():
    x = randn(1, 1, 1, 2, grad=True)
    with pytest.raises(RuntimeError, match="no gradient"):
        ff.rotary_into_cache(x, x, x, indices([0]), x.detach(), x.detach(), inv_freq=None)


@pytest.mark.gpu
def test_a_long_batch():
    q, k, _ = (x.requires_grad_() for x in projection(2, 40_000, 8, 2, 64, torch.bfloat16))
    positions = torch.arange(90_000, 130_000, device=DEVICE)
    check(ff.rotary, textbook, q=q, k=k, positions=positions, inv_freq=frequencies(32))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cuda_graph_follows_the_positions(backend):
    q, k, v = projection(2, 1, 8, 2, 64)
    positions, inv_freq, caches = indices([[0], [2]]), frequencies(32), torch.zeros(2, 2, 2, 8, 64, device=DEVICE)
    step, graph = partial(ff.rotary_into_cache, q, k, v, positions, *caches, inv_freq=inv_freq), torch.cuda.CUDAGraph()
    with ff.backend(backend):
        step()
        with torch.cuda.graph(graph):
            step()
    positions += 3
    graph.replay()
    torch.testing.assert_close(caches[0, [0, 1], :, [3, 5]], textbook(q, k, positions, inv_freq)[1][:, :, 0])


def test_rotary_needs_its_frequencies():
    with pytest.raises(TypeError, match="inv_freq"):
        ff.rotary(randn(1, 2, 3, 8), randn(1, 2, 3, 8), indices([0, 1, 2]), inv_freq=None)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("trained", [(True, False), (False, True)])
def test_a_frozen_input_gives_a_frozen_result(backend, trained):
    with ff.backend(backend):
        results = ff.rotary(
            *(randn(1, 2, 3, 8, grad=grad) for grad in trained), indices([0, 1, 2]), inv_freq=frequencies(4)
        )
    assert tuple(result.requires_grad for result in results) == trained
