"""Tiny random Hugging Face models, their inputs, and the comparison with their own `eager` selves."""

import copy

import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedformer as ff
from support.judge import DEVICE

VOCABULARY = 40
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
_BERT = _TEXT | _SIZES | {"initializer_range": 0.2}
_LLAMA = _BERT | {"num_key_value_heads": 1, "head_dim": 16}
_BOTH_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_BART = _TEXT | {"d_model": 32, "init_std": 0.2, "decoder_start_token_id": 1}
for _side in "encoder", "decoder":
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 48}
_T5 = _TEXT | {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 1}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 9, "begin_suppress_tokens": None, "eos_token_id": 39}
_MODERN = {"local_attention": 4, "num_hidden_layers": 2, "cls_token_id": 1, "sep_token_id": 2}

MODELS = {
    "bert": ("BertForMaskedLM", _BERT),
    "roberta": ("RobertaForMaskedLM", _BERT),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _BERT),
    "distilbert": ("DistilBertForMaskedLM", _TEXT | {"dim": 32, "hidden_dim": 48, "n_heads": 2, "n_layers": 1}),
    "modernbert": ("ModernBertForMaskedLM", _BERT | _MODERN),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"n_embd": 32, "n_head": 2, "n_layer": 1, "initializer_range": 0.2}),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA | _BOTH_KINDS | {"use_sliding_window": True}),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 4}),
    "gemma2": ("Gemma2ForCausalLM", _LLAMA | _BOTH_KINDS | {"attn_logit_softcapping": 0.2}),
    "mixtral": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 3, "experts_implementation": "eager"}),
    "gpt_oss": ("GptOssForCausalLM", _LLAMA | _BOTH_KINDS | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "bart": ("BartForConditionalGeneration", _BART | {"forced_eos_token_id": None}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 12, "patch_size": 4, "initializer_range": 0.2}),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
}
DECODERS = ["gpt2", "llama", "qwen2", "qwen3", "mistral", "gemma2", "mixtral", "gpt_oss"]
SEQ2SEQ = ["bart", "t5", "whisper"]


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen += [(function, x.shape) for x in tree_leaves(result) if torch.is_tensor(x)]
        return result


def build(family, attention="eager", kind=None, **changes):
    """In eval mode, with no bias at zero and no norm's weight at one. `kind` is a class or its name."""
    name, settings = MODELS[family]
    kind = kind if isinstance(kind, type) else getattr(hf, kind or name)
    model = kind(kind.config_class(**settings | changes, attn_implementation=attention))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(DEVICE).eval()


def fused_copy(model, **options):
    return ff.fuse(copy.deepcopy(model), **options)


def text(length=9, side="right", lengths=None):
    lengths = torch.tensor(lengths or [length, length - 4], device=DEVICE)
    real = torch.arange(length, device=DEVICE) < lengths[:, None]
    real = real.flip(1) if side == "left" else real
    return {
        "input_ids": torch.randint(2, VOCABULARY - 1, real.shape, device=DEVICE) * real,
        "attention_mask": real.long(),
    }


def inputs_for(family, side="right", length=9):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 12, 12, device=DEVICE)}
    inputs = {"input_features": torch.randn(2, 8, 18, device=DEVICE)} if family == "whisper" else text(length, side)
    if family in SEQ2SEQ:
        inputs |= {f"decoder_{name}": x for name, x in text(length - 2, side).items()}
    return inputs


def generate(model, inputs, **options):
    prompt = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = hf.GenerationMixin.generate(model, **prompt, **options)  # Whisper's own wants a real vocabulary
    return out.sequences, torch.stack(out.logits)


def real_logits(model, inputs, **keywords):
    logits = model(**inputs, **keywords).logits
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return logits if real is None or real.dim() != 2 else logits[real.bool()]


def step(model, inputs, **keywords):
    """The logits at real positions, and each trained parameter's gradient for a loss on them."""
    model.zero_grad()
    logits = real_logits(model, inputs, **keywords).float()
    logits.logsumexp(-1).mean().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def answers(model, inputs, **keywords):
    """All the tensors that the model returns, padded positions included, and the gradients of its loss, if any."""
    model.zero_grad()
    result = {name: x for name, x in model(**inputs, **keywords).items() if torch.is_tensor(x)}
    if "loss" in result:
        result["loss"].backward()
    return result | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(result, expected):
    """For float32: a wrong mask, scale or weight moves these models' values by a hundredth or more."""
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=2e-5)
