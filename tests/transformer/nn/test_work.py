"""What a call costs: launches, syncs, matrix work and saved memory."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fusedformer as ff
from fusedformer.kernels.common.philox import DropoutParams
from fusedformer.kernels.runtime.launch import record_launches
from fusedformer.packing import to_host
from support.judge import DEVICE, on_kernels, randn
from support.modules import WIDTH, as_float, encoder, fused_copy, future, right_padding, transformer

_FREE = ("empty", "new_empty", "_unsafe_view", "fill_")  # the tests fill every fresh buffer


class _Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if not operator.is_view and not operator.__name__.startswith(_FREE):
            is_activation = torch.is_tensor(args[0]) and args[0].shape[:1] == (TOKENS,)
            self.counts[operator.overloadpacket.__name__ + " of tokens" * is_activation] += 1
        return out


LENGTHS = (70, 40, 2)  # a GPU rounds their sum up to itself
TOKENS = sum(LENGTHS)


@contextmanager
def counting():
    """Every kernel that the block would launch, Triton's and PyTorch's, by name."""
    counts = Counter()
    with ff.backend("triton"), record_launches(execute=False) as launches, _Operators(counts):
        yield counts
    counts.update(launch.name for launch in launches)


def per_layer(call, **options):
    counts = []
    for layers in 2, 3:
        model = fused_copy(encoder(layers, **options), drop_padding=True)
        counts.append(call(model))
    return counts[1] - counts[0], counts[0]


@pytest.mark.parametrize("masks", ["none", "padding", "tensor"])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [True, False])
@torch.no_grad()
def test_a_layer_is_seven_launches_and_no_copy(masks, norm_first, batch_first):
    src = randn(*(3, 70) if batch_first else (70, 3), WIDTH, dtype=torch.bfloat16)
    arguments = {"none": (), "padding": (None, right_padding(70, *LENGTHS)), "tensor": (future(70),)}[masks]

    def call(model):
        model.eval().bfloat16()
        with counting() as counts:
            model(src, *arguments)
        return counts

    layer, two_layers = per_layer(call, norm_first=norm_first, batch_first=batch_first)
    assert layer.total() <= 7, layer
    assert not any(name.startswith(("clone", "copy", "_to_copy", "cat")) for name in layer), layer
    if masks == "none":  # pre-norm has one more norm to start with
        assert two_layers.total() <= 14 + 2 * norm_first, two_layers


@pytest.mark.parametrize("norm_first", [False, True])
def test_autocast_training_casts_no_activation_and_sums_one_bias(norm_first):
    src, padding = randn(3, 70, WIDTH, grad=True), right_padding(70, *LENGTHS)

    def call(model):
        with counting() as counts:
            with torch.autocast(DEVICE, torch.bfloat16):
                out = model(src, None, padding)
            out.backward(torch.ones_like(out))
        return counts

    layer, _ = per_layer(call, norm_first=norm_first, dropout=0.1)
    passes = {name: count for name, count in layer.items() if name.endswith("of tokens") and "mm" not in name}
    assert passes == {"sum of tokens": 1}, layer  # the QKV bias
    assert layer["_foreach_copy_"] == 2 and not layer["_to_copy"], layer  # all the weights, and all their gradients


def test_a_transformer_draws_once_a_layer_and_keeps_its_memory_packed():
    model, source = fused_copy(transformer(dropout=0.1), drop_padding=True), right_padding(9, 9, 4)
    inputs = (randn(2, 9, WIDTH), randn(2, 7, WIDTH), None, None, None, source, right_padding(7, 2, 7), source)
    with counting() as counts:
        with torch.autocast(DEVICE, torch.bfloat16):
            out = model(*inputs)
        forward = counts.copy()
        out.backward(torch.ones_like(out))
    assert (forward["randint"], forward["index_select"], forward["index_copy_"]) == (2, 2, 1), forward
    # One joins the gradients of cross-attention's keys and values. Those of its weights need none.
    assert (counts - forward)["cat"] + (counts - forward)["stack"] == 1, counts


def test_every_dropout_has_a_seed_of_its_own():
    model, seeds = fused_copy(transformer(dropout=0.1)).half(), []

    def collect(value):
        if isinstance(value, DropoutParams) and value.seed is not None:
            assert value.seed.data_ptr() % 16 == 0
            seeds.append(value.seed.item())
        elif isinstance(value, tuple):
            for item in value:
                collect(item)

    with torch.no_grad(), record_launches(execute=False) as launches:
        for seed in 1, 2, 1:
            torch.manual_seed(seed)
            model(randn(2, 9, WIDTH, dtype=torch.float16), randn(2, 7, WIDTH, dtype=torch.float16))
    collect(tuple(launch.args for launch in launches))
    assert len(seeds) == 30 and len(set(seeds[:20])) == 20 and seeds[20:] == seeds[:10]


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_a_whole_transformer_syncs_once(monkeypatch):
    model, source, target = fused_copy(transformer(), drop_padding=True), right_padding(9, 9, 4), right_padding(7, 2, 7)
    inputs = (randn(2, 9, WIDTH), randn(2, 7, WIDTH), None, as_float(future(7)), None, source, target, source)
    with record_launches(execute=False):
        if DEVICE == "cpu":
            copies = []

            def from_a_gpu(*tensors):
                with mock.patch.object(torch.Tensor, "is_cpu", False):
                    arrays = to_host(*tensors)
                assert all(torch.equal(torch.from_numpy(array), x) for array, x in zip(arrays, tensors, strict=True))
                return arrays

            monkeypatch.setattr(torch.Tensor, "cpu", lambda x: copies.append(x) or x)
            monkeypatch.setattr("fusedformer.nn.masks.to_host", from_a_gpu)
            model(*inputs)
            assert len(copies) == 1
            return
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning) as caught:
                model(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.interpreter
@torch.no_grad()
def test_three_quarters_padding_is_at_most_three_tenths_of_the_work():
    from support.interpreter import count_dot_work

    model, src, work = fused_copy(encoder(1).eval().half()), randn(2, 512, WIDTH, dtype=torch.float16), []
    for lengths in (512, 512), (150, 106):
        with on_kernels(), count_dot_work() as dots, FlopCounterMode(display=False) as matmuls:
            model(src, None, right_padding(512, *lengths))
        assert dots.total and matmuls.get_total_flops()
        work.append(2 * dots.total + matmuls.get_total_flops())
    assert work[1] <= 0.3 * work[0]


def test_training_saves_less_than_half_of_what_stock_saves():
    stock, src = encoder(dropout=0.1, dim_feedforward=4 * WIDTH), randn(4, 128, WIDTH, grad=True)
    saved = []
    for model in stock, fused_copy(stock, drop_padding=True):
        storages = {}

        def note(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with hooks, record_launches(execute=False), torch.autocast(DEVICE, torch.bfloat16):
            out = model(src, None, right_padding(128, 128, 40, 30, 20))
        saved.append(sum(storages.values()))
        del out
    assert saved[1] <= saved[0] / 2
