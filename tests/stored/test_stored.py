"""Files that a release wrote open whole. Each folder is named after the commit that wrote it, with `write.py`."""

import json
import tomllib
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.benchmarks.cli import app
from fusedformer.benchmarks.results_file import Results
from fusedformer.kernels.runtime import tuned
from support.judge import DEVICE, on_kernels

pytestmark = pytest.mark.parametrize("folder", [Path(__file__).with_name("0274ae2")], ids=lambda path: path.name)


def load(path, **options):
    return torch.load(path, map_location=DEVICE, **{"weights_only": False} | options)


@torch.no_grad()
def assert_same_answer(model, case):
    with on_kernels():
        torch.testing.assert_close(model(*case["args"], **case["kwargs"]), case["answer"], atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("name", ["encoder", "transformer", "Encoder", "CausalLM", "Seq2SeqLM"])
def test_a_pickled_model(folder, name):
    case = load(folder / "models.pt")[name]
    assert_same_answer(case["model"], case)


@pytest.mark.parametrize("name", ["Encoder", "CausalLM", "Seq2SeqLM"])
def test_weights(folder, name):
    case = load(folder / "models.pt")[name]
    model = getattr(ff.models, name)(case["model"].config).to(DEVICE).eval()
    model.load_state_dict(load(folder / "weights.pt", weights_only=True)[name])
    assert_same_answer(model, case)


@torch.no_grad()
def test_pickled_hugging_face_models(folder):
    tokens = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]], device=DEVICE)
    real = tokens != 0
    try:
        answers = [model(tokens, real).last_hidden_state for model in load(folder / "huggingface-stock.pt")]
    except AttributeError as error:
        pytest.skip(f"this version of transformers cannot run its own older pickles: {error}")
    for model, answer in zip(load(folder / "huggingface.pt"), answers, strict=True):
        with on_kernels("attention_fwd", "hidden_forward"):
            torch.testing.assert_close(model(tokens, real).last_hidden_state[real], answer[real])
        torch.testing.assert_close(ff.unfuse(model)(tokens, real).last_hidden_state, answer)


def test_results(folder):
    path = folder / "results.json"
    assert Results.read(path).rows == json.loads(path.read_text())["rows"]
    result = CliRunner().invoke(app, ["report", str(path)])
    assert result.exit_code == 0 and "add-norm" in result.output


def test_a_tile_table(folder):
    table = tomllib.loads(tuned.migrate_table((folder / "tiles.toml").read_text()))
    assert table["attention/dbias/half/d128/sparse+bias16"]["stages"] == 3
    assert table["norm.backward.w1024.b16"]["persistent"] == 2
    assert table["feedforward.saving.half.large"].items() >= {"persistent": 1, "group_m": 8}.items()
