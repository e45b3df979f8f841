"""Continuous batching on a fused model, against the stock forward of each whole text."""

import dataclasses
from unittest import mock

import pytest
import torch
import transformers as hf

import fusedformer as ff
from fusedformer.huggingface import attention, compat
from support import families
from support.graphs import graphs
from support.huggingface import VOCABULARY, assert_same, build, fused_copy
from support.judge import DEVICE, on_kernels

pytestmark = pytest.mark.filterwarnings("error:.*runs without CUDA graphs")
_FIELDS = {field.name for field in dataclasses.fields(hf.ContinuousBatchingConfig)}
PAGE = "page_size" if "page_size" in _FIELDS else "block_size"


def prompts(*lengths):
    """They begin alike, so that they share pages."""
    prefix = torch.randint(2, VOCABULARY - 1, (17,))
    return [torch.cat([prefix, torch.randint(2, VOCABULARY - 1, (n,))])[:n].tolist() for n in lengths]


def assert_as_stock(stock, fused, inputs, new=6, persistent=False, **options):
    """Returns the kinds of batch whose attention was given a block table."""
    config = hf.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = {PAGE: 16, "num_blocks": 32, "max_batch_tokens": 16}
    options = hf.ContinuousBatchingConfig(**sizes | options, return_logprobs=True)
    with mock.patch.object(attention, "attention", side_effect=attention.attention) as calls:
        results = fused.generate_batch(inputs, config, options, persistent_manager=persistent, progress_bar=False)
    for result, prompt in zip(results.values(), inputs, strict=True):
        assert result.error is None and len(result.generated_tokens) == new
        logits = stock(torch.tensor([prompt + result.generated_tokens[:-1]], device=DEVICE)).logits.detach()
        logprobs, tokens = logits[0, -new:].log_softmax(-1).max(-1)
        assert result.generated_tokens == tokens.tolist()
        assert_same(torch.tensor(result.logprobs), logprobs.cpu())
    paged = [call.args[3] for call in calls.call_args_list if call.kwargs.get("block_table") is not None]
    return {"step" if mask.cu_seqlens is None else "chunks" for mask in paged}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_chunked_prompts_and_steps_give_the_stock_tokens(family):
    stock = build(family)
    with ff.backend("torch"):
        assert assert_as_stock(stock, fused_copy(stock), prompts(40, 3, 19, 1, 33)) == {"step", "chunks"}


@pytest.mark.parametrize(("family", "window"), [("mistral", 21), ("gemma2", 32), ("gpt_oss", 4), ("qwen2", 100)])
def test_a_window_is_read_in_place_unless_a_chunk_would_overwrite_it(family, window):
    """With two rows in a batch, sequences that have gone round their rings take steps beside later prompts."""
    stock, inputs = build(family, sliding_window=window), prompts(19, 30, 2, 1, 18, 3, 40)
    gathers = mock.Mock(side_effect=compat.write_and_gather)
    with ff.backend("torch"), mock.patch.object(compat, "write_and_gather", gathers):
        assert assert_as_stock(stock, fused_copy(stock), inputs, 9, max_requests_per_batch=2) == {"step", "chunks"}
    batches = [call.args[0] for call in gathers.call_args_list]
    assert bool(batches) == (window < 40) and all(x["input_ids"].shape[1] >= len(x["cu_seq_lens_q"]) for x in batches)


def test_steps_without_tables_read_a_full_ring_in_place():
    stock = build("mistral", sliding_window=37)
    with ff.backend("torch"), mock.patch.object(compat, "write_and_gather", None):
        assert assert_as_stock(stock, fused_copy(stock), prompts(30, 35), 45, max_blocks_per_request=0) == {"chunks"}


def test_keys_that_a_layer_changes_are_gathered():
    changing = families.build(hf.DiffLlamaForCausalLM)
    with ff.backend("torch"):
        assert not assert_as_stock(changing, fused_copy(changing), prompts(20, 3))


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("qwen2", 18)])
def test_steps_are_replayed_and_a_manager_can_be_kept(family, window):
    stock = build(family, num_hidden_layers=2, sliding_window=window)
    fused = fused_copy(stock, cuda_graphs=True)
    with graphs() as captures:
        assert_as_stock(stock, fused, prompts(4, 3, 5), 20, persistent=True)
        made = len(captures)
        assert_as_stock(stock, fused, prompts(2, 6, 1), 20, persistent=True)
    assert 1 <= made <= len(captures) <= 4 and fused.config._attn_implementation.startswith("fusedformer")
    assert not assert_as_stock(stock, ff.unfuse(fused), prompts(4, 3))


@pytest.mark.interpreter
def test_on_the_kernels():
    stock = build("qwen2", sliding_window=20)
    with on_kernels("attention_fwd", "rotary_kernel"):
        assert assert_as_stock(stock, fused_copy(stock), prompts(19, 2), 4) == {"step", "chunks"}


def test_a_model_that_cannot_be_served_says_why():
    with pytest.raises(ValueError, match="unfused, because its forward does not run"):
        ff.fuse(build("bert", kind="BertLMHeadModel")).generate_batch([[3, 4]], max_new_tokens=2)
