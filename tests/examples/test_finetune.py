import runpy
from pathlib import Path

import pytest
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import fusedformer as ff
from support.huggingface import build

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"


@pytest.mark.filterwarnings("ignore")
def test_a_tiny_model_learns_the_answers_and_resumes(tmp_path):
    words = ["<end>", "<unknown>", "Ahoy", "Set", "sail", "for"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path / "tiny")
    build("llama").save_pretrained(tmp_path / "tiny")
    main, places = runpy.run_path(str(EXAMPLE))["main"], (str(tmp_path / "tiny"), str(tmp_path / "out"))
    with ff.backend("torch"), ff.record_paths() as paths:
        first, resumed = main(*places, steps=4), main(*places, steps=6, resume=True)
    assert sum(path.op == "linear_cross_entropy" for path in paths) == 6
    assert resumed[:4] == first and resumed[-1] < first[0] - 0.05
