import re
import runpy
from pathlib import Path

import pytest

import fusedformer as ff

EXAMPLE = Path(__file__).parents[2] / "examples" / "quantized_accuracy.py"


@pytest.mark.download
def test_minilm_keeps_its_embeddings_in_both_schemes(capsys):
    pytest.importorskip("torchao")
    with ff.backend("torch"):  # The interpreter is slow.
        runpy.run_path(str(EXAMPLE))["main"](sentences=16, only="MiniLM")
    cosines = [float(found) for found in re.findall(r"cosine (\S+) on average", capsys.readouterr().out)]
    assert len(cosines) == 2 and all(0.995 <= cosine < 1 for cosine in cosines)
