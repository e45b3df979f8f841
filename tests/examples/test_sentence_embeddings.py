import runpy
from pathlib import Path

import pytest

from fusedformer.kernels.runtime.launch import record_launches

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentence_embeddings.py"


@pytest.mark.download
def test_minilm_matches_the_original_through_the_kernels(capsys):
    with record_launches() as launches:
        difference = runpy.run_path(str(EXAMPLE))["main"]()
    assert launches and difference <= 1e-4
    printed = capsys.readouterr().out
    assert all(f"{op} ran on triton" in printed for op in ("attention", "add_norm", "feed_forward"))
