"""The examples on `ff.models` do what they say."""

import runpy
from pathlib import Path

import matplotlib.image
import pytest

import fusedformer as ff
from support.judge import DEVICE

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, **arguments):
    with ff.backend("torch" if DEVICE == "cpu" else "auto"):  # as for a user, who has no interpreter switched on
        return runpy.run_path(str(EXAMPLES / name))["main"](**arguments)


@pytest.mark.parametrize("attention", ["softmax", "linear"])
def test_counting(attention, capsys):
    assert run("count_on.py", attention=attention) == [6, 4]
    assert "1 2 3 4 5 -> 6" in capsys.readouterr().out


def test_translation(tmp_path):
    assert run("translate.py", out=tmp_path / "plot.png") >= 0.95
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0.05


@pytest.mark.download
def test_pretrained_text(capsys):
    run("write_text.py", prompt="The capital of France is", tokens=4)
    assert "The capital of France is Paris" in capsys.readouterr().out
