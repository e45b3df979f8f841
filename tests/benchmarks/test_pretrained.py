"""`fusedformer bench --model`, on tiny models in a folder."""

import importlib
import re
import sys

import pytest
from typer.testing import CliRunner

import fusedformer as ff
from fusedformer.benchmarks.cli import app

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32, "max_position_embeddings": 32}
IMAGE = SIZES | {"image_size": 8, "patch_size": 4}
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
WHISPER |= {"vocab_size": 32, "pad_token_id": 0, "max_source_positions": 8, "max_target_positions": 12}
MODELS = {
    "BertForMaskedLM": (TEXT, "input_ids [2, 32]; "),
    "LlamaForSequenceClassification": (TEXT, "input_ids [2, 32]; "),
    "T5ForConditionalGeneration": (
        {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "vocab_size": 32},
        "decoder_",
    ),
    "ViTForImageClassification": (IMAGE, "pixel_values [2, 3, 8, 8]"),
    "CLIPModel": ({"text_config": TEXT, "vision_config": IMAGE}, "pixel_values [2, 3, 8, 8], input_ids [2, 32]"),
    "WhisperForConditionalGeneration": (WHISPER, "input_features [2, 80, 16], decoder_input_ids [2, 12]"),
}


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name, value in {"ROUNDS": 1, "SAMPLE_SECONDS": 0, "WARM_SECONDS": 0}.items():
        monkeypatch.setattr(importlib.import_module("fusedformer.compare"), name, value)
    with ff.backend("torch"):  # The interpreter is slow.
        yield


def saved(name, folder):
    kind = getattr(transformers, name)
    kind(kind.config_class(**MODELS[name][0])).save_pretrained(folder)
    return folder


def bench(*args, status=0):
    result = CliRunner().invoke(app, ["bench", "--model", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert not status or (result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1)
    return result.output


@pytest.mark.parametrize("mode", ["--forward", "--train"])
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_gets_its_input_and_a_report(name, mode, tmp_path):
    output = bench(saved(name, tmp_path / "[red]:smile:"), "--batch", 2, "--dtype", "fp32", mode)
    assert f"[red]:smile:: {name} in fp32" in output and MODELS[name][1] in output and "Speedup" in output
    errors = re.findall(r"(\S+) in (?:outputs|gradients)", output)
    assert len(errors) == 1 + (mode == "--train") and max(map(float, errors)) < 1e-3
    assert ("drop_padding=True" in output) == (not name.startswith("ViT"))


def test_length_and_dtype_apply_or_are_refused(tmp_path):
    bert, vit = saved("BertForMaskedLM", tmp_path / "bert"), saved("ViTForImageClassification", tmp_path / "vit")
    output = bench(bert, "--batch", 1, "--length", 9, "--dtype", "bf16", "--train")
    assert "in bf16" in output and "input_ids [1, 9]" in output
    assert "more than the model's 32 positions" in bench(bert, "--length", 33, status=2)
    assert "dtype must be one of" in bench(bert, "--dtype", "fp8", status=2)
    assert "--length does not apply" in bench(vit, "--length", 8, status=2)


def test_a_scheme_quantises_the_fused_side(tmp_path):
    pytest.importorskip("torchao")
    bert = saved("BertForMaskedLM", tmp_path)
    output = bench(bert, "--batch", 2, "--dtype", "fp32", "--scheme", "fp8")
    assert "\nfp8 " in output and 1e-4 < float(re.findall(r"(\S+) in outputs", output)[0]) < 0.1
    assert "scheme must be" in bench(bert, "--scheme", "int4", status=2)
    assert "does not go with --train" in bench(bert, "--scheme", "fp8", "--train", status=2)


@pytest.mark.parametrize("args", ["--heads 2", "--quick", "--box 0.1", "--json out.json", "--list", "--provider flex"])
def test_other_options_are_refused_by_name(args, tmp_path):
    assert f"{args.split()[0]} does not apply to --model" in bench(tmp_path, *args.split(), status=2)


def test_what_is_missing_gets_one_line(tmp_path, monkeypatch):
    assert "a workload does not apply" in bench(tmp_path, "hf-bert", status=2)
    assert "not a folder with a config.json" in bench(tmp_path / "no\nmodel", status=2)
    transformers.BertConfig().save_pretrained(tmp_path)  # It has no weights.
    assert "cannot load" in bench(tmp_path, status=2)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in bench(tmp_path, status=2)
