"""What a user gets from `pip install .`, seen from outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fusedformer as ff

ROOT = Path(__file__).parents[1]
FOLDERS = {"transformer": "fusedformer", "kernels": "fusedformer/kernels", "benchmarks": "fusedformer/benchmarks"}

pytestmark = pytest.mark.xdist_group("packaging")  # one build

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None  # as on a Mac: importing it fails
import torch
from typer.testing import CliRunner
import fusedformer as ff
from fusedformer.benchmarks.cli import app

layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
model, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(2, 5, 16)
padding = torch.arange(5) >= torch.tensor([[5], [3]])
expected = model(x, src_key_padding_mask=padding)
with ff.record_paths() as paths:
    result = ff.fuse(model)(x, src_key_padding_mask=padding)
    result.sum().backward()
    ff.rotary(x[None], x[None], torch.arange(5), inv_freq=torch.ones(8))
torch.testing.assert_close(result, expected)
assert {path.reason for path in paths} == {"Triton is not installed"}, paths
assert CliRunner().invoke(app, ["--help"]).exit_code == 0
for name, module in list(sys.modules.items()):
    assert not name.startswith("fusedformer") or (module.__file__ or [*module.__path__][0]).startswith(sys.argv[1])
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return site


def test_the_wheel_holds_every_module_and_table_under_one_name(site):
    wanted = {
        Path(package) / file.relative_to(ROOT / folder)
        for folder, package in FOLDERS.items()
        for pattern in ("*.py", "*.toml", "py.typed")
        for file in (ROOT / folder).rglob(pattern)
    }
    assert [file for file in wanted if not (site / file).exists()] == []
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"fusedformer", "bin"}
    assert (site / "bin" / "fusedformer").exists()


def test_the_installed_package_works_without_triton(site, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", WITHOUT_TRITON, site], check=True, cwd=tmp_path, env=environment)


def test_the_version_is_the_wheels_and_has_an_entry_in_the_changelog(site):
    (metadata,) = site.glob("*.dist-info")
    assert metadata.name == f"fusedformer-{ff.__version__}.dist-info"
    assert f"\n## {ff.__version__}" in (ROOT / "CHANGELOG.md").read_text()


def test_the_wheel_leaves_triton_to_pytorch(site):
    """A ROCm build of PyTorch brings its own, under another name and in the same folder."""
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    assert all("extra ==" in each for each in distribution.requires if each.startswith("triton"))


def test_the_checkout_shadows_nothing_that_transformers_imports():
    code = "from transformers import BertModel, LlamaModel; import fusedformer.kernels.attention.api"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
