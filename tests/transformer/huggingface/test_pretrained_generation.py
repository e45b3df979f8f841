"""A real chat model gives the same text fused as stock."""

import copy

import pytest
import torch
import transformers as hf

import fusedformer as ff
from fusedformer.huggingface.decoder import cache_name
from support.graphs import graphs
from support.judge import DEVICE

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a fruit.", "What is the capital of France? Answer in one sentence."]
NEW = {"max_new_tokens": 6, "do_sample": False}

pytestmark = [
    pytest.mark.download,
    pytest.mark.xdist_group("smollm"),
    pytest.mark.filterwarnings("error:.*without CUDA"),
]


@pytest.fixture(scope="module")
def loaded():
    stock = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    fused = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    return hf.AutoTokenizer.from_pretrained(NAME, padding_side="left"), stock, ff.fuse(fused, cuda_graphs=True)


def chat(tokenizer, *conversations):
    messages = [
        [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)] for turns in conversations
    ]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    return tokenizer.apply_chat_template(messages, **options).to(DEVICE)


def test_a_ragged_batch_and_generate_batch(loaded):
    tokenizer, stock, fused = loaded
    inputs = chat(tokenizer, *([question] for question in QUESTIONS))
    expected = stock.generate(**inputs, **NEW)
    with graphs() as captures:
        assert torch.equal(fused.generate(**inputs, **NEW), expected) and len(captures) == 2
    prompts = [row[real == 1].tolist() for row, real in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    config = hf.GenerationConfig(**NEW, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id)
    with ff.backend("auto" if DEVICE == "cuda" else "torch"):
        results = fused.generate_batch(prompts, config, hf.ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=48))
    texts = tokenizer.batch_decode([x.generated_tokens for x in results.values()], skip_special_tokens=True)
    assert texts == tokenizer.batch_decode(expected[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_chat_of_two_turns(loaded):
    tokenizer, *models = loaded
    results = []
    for model in models:
        cache, turns = hf.DynamicCache(config=model.config), []
        with graphs():
            for question in QUESTIONS:
                inputs = chat(tokenizer, [*turns, question])
                out = model.generate(**inputs, **NEW, **{cache_name(model): cache})
                turns += [question, tokenizer.decode(out[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)]
        results.append((turns, cache.get_seq_length()))
    assert results[0] == results[1]
