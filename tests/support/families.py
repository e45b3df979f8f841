"""A tiny model and inputs for any Hugging Face family, with no entry for each, and the checks that admit a family."""

import copy
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from torch.utils._pytree import tree_leaves

import fusedformer as ff
from fusedformer.huggingface import heads
from fusedformer.huggingface.models import FusedModel
from fusedformer.huggingface.names import NAME
from fusedformer.packing import Packing
from support.graphs import graphs
from support.judge import DEVICE

WIDTH, HEADS, VOCABULARY, LENGTH = 32, 2, 96, 12
# The first pattern that matches the name of a whole number in a config gives its tiny value.
_SIZES = {
    r"(mamba_n_heads|mamba_num_heads|mm_tokens_per_image)": 4,
    r"(mamba_d_ssm)": 2 * WIDTH,
    r"(mamba_n_groups|n_groups|attn_layer_offset)": 1,
    r"(attn_layer_period|scale_factor)": 2,
    r"(qk_(rope|nope)_head_dim|rotary_dim|index_head_dim)": 8,
    r"(\w+_)?(head_dim|head_size|d_kv|kv_channels|dim_head|d_head|lora_rank)": 16,
    r"(\w+_)?(intermediate_size\w*|ffn_dim|d_ff|n_inner|ffn_hidden_size|dff|intermediate_dim|mlp_dim)": 48,
    r"moe_hidden_size": 48,
    r"(\w+_)?(hidden_size\w*|d_model|n_embd|embed_dim|hidden_dim|embedding_size|embedding_dim|projection_dim)": WIDTH,
    r"(dim|word_embed_proj_dim|projection_size|lru_width|\w+_(input|output)_dim|output_dim|d_latents)": WIDTH,
    r"(\w+_)?(num_key_value_heads|num_kv_heads|key_value_heads)": HEADS,
    r"(\w+_)?(attention_heads|n_heads?|num_heads)|num_attention_heads\w*": HEADS,
    r"(\w+_)?(num_experts|num_local_experts|n_routed_experts|moe_num_experts)": 4,
    r"(num_experts_per_tok\w*|moe_k|moe_topk|top_k_experts|moe_top_k)": 2,
    r"(n_group|topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts)": 1,
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"(sliding_window\w*|local_attention|attention_chunk_size)": 4,
    r"(num_mel_bins|mamba_d_state|mamba_chunk_size|state_size)": 16,
    r"(max_source_positions)": 16,
}
_OFTEN_UNSET = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
    "vocab_size",
)
_DEPTH = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers|depth)"
_MAIN_CLASSES = ("ForConditionalGeneration", "ForMaskedLM", "ForCausalLM", "LMHeadModel", "Model")
_LARGEST = 20_000_000  # weights


def all_families():
    files = Path(hf.__file__).parent.glob("models/*/modeling_*.py")
    return {
        file.stem.removeprefix("modeling_"): f"transformers.models.{file.parent.name}.{file.stem}" for file in files
    }


def model_classes(family):
    home = importlib.import_module(all_families()[family])
    kinds = [getattr(home, name) for name in home.__all__ if "pretrained" not in name.lower()]
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, hf.PreTrainedModel)]


def main_class(family):
    kinds = sorted(model_classes(family), key=lambda kind: len(kind.__name__))
    return next(kind for ending in _MAIN_CLASSES for kind in kinds if kind.__name__.endswith(ending))


def _shrink(settings, has_mrope):
    """Only what changes is returned, so that a config derives the rest again."""
    tiny, depths = {}, {name: x for name, x in settings.items() if re.fullmatch(_DEPTH, name) and type(x) is int}
    for_each_layer = {name: x for name, x in settings.items() if type(x) is list and len(x) in depths.values()}
    rows = [str(row) for row in zip(*for_each_layer.values(), strict=False)]
    kept = sorted({rows.index(row) for row in rows} | {0, 1})[:4] if len(rows) > 1 else [0, 1]  # each kind of layer
    token_ids = sorted({x for name, x in settings.items() if re.search(r"token_(id|index)$", name) and type(x) is int})
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            tiny[name] = {"model_type": value["model_type"], **_shrink(value, has_mrope)}
        elif name in depths:
            tiny[name] = min(value, len(kept))
        elif name in for_each_layer and len(value) > len(kept):
            tiny[name] = [value[index] for index in kept]
        elif re.search(r"token_(id|index)$", name) and type(value) is int and value >= 10:
            tiny[name] = VOCABULARY - 1 - token_ids.index(value)
        elif name == "eos_token_id" and type(value) is list:
            tiny[name] = VOCABULARY - 1
        elif re.search(r"suppress_tokens$", name):
            tiny[name] = None
        elif re.search(r"drop|jitter", name) and type(value) is float:
            tiny[name] = 0.0
        elif name in ("conv_dim", "hidden_sizes") and isinstance(value, list | tuple):
            tiny[name] = [WIDTH] * len(value)
        elif (type(value) is int and value > 0) or (value is None and name in _OFTEN_UNSET):
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
            tiny |= {} if size is None else {name: size}
    if "num_key_value_heads" in tiny and (settings["num_key_value_heads"] or 0) < settings.get(
        "num_attention_heads", 0
    ):
        tiny["num_key_value_heads"] = 1
    if "qk_rope_head_dim" in tiny:  # MLA derives the first two, and has as many heads of keys as of queries.
        tiny = {name: x for name, x in tiny.items() if name not in ("head_dim", "qk_head_dim")}
        tiny |= {"num_key_value_heads": HEADS}
    if type(settings.get("image_size")) is type(settings.get("patch_size")) is int:
        tiny["image_size"] = 4 * settings["patch_size"]
    if settings.get("pad_token_id", 0) is None:
        tiny["pad_token_id"] = 0
    if "decoder_start_token_id" in settings or settings.get("is_encoder_decoder"):
        tiny["decoder_start_token_id"] = 1
    rope = settings.get("rope_parameters") or {}
    if "rope_theta" in rope and has_mrope:
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        tiny["rope_parameters"] = rope | {"mrope_section": [pairs // 4, pairs // 4, pairs - pairs // 4 * 2]}
    return tiny


def build(kind, attention="eager"):
    """In eval mode, with weights large enough for every layer to matter."""
    torch.manual_seed(0)
    settings = _shrink(kind.config_class().to_dict(), "mrope_section" in inspect.getsource(inspect.getmodule(kind)))
    config = kind.config_class(**settings, attn_implementation=attention)
    with torch.device("meta"):
        assert kind(copy.deepcopy(config)).num_parameters() < _LARGEST
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel():
                parameter.add_(torch.randn_like(parameter) * min(0.1, parameter.shape[1:].numel() ** -0.5))
    return model.to(DEVICE).eval()


def text(model, side, lengths=(LENGTH, 3, 7)):
    real = torch.arange(LENGTH) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if side == "left" else real if side else torch.ones_like(real)
    pad = getattr(model.config.get_text_config(), "pad_token_id", 0) or 0
    tokens = torch.randint(10, 60, real.shape).masked_fill(~real, pad)
    return {"input_ids": tokens.to(DEVICE), "attention_mask": real.long().to(DEVICE)}


def _media(config, names):
    """An image or a sound for a function with these parameters."""
    vision, audio = getattr(config, "vision_config", config), getattr(config, "audio_config", config)
    made = {}
    if "pixel_values" in names or "pixel_values_videos" in names:
        size, channels = getattr(vision, "image_size", 64), getattr(vision, "num_channels", 3)
        size = list(size) if isinstance(size, list | tuple) else [size, size]
        frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
        made["pixel_values"] = torch.randn(3, *frames, channels, *size)
        if "image_grid_thw" in names:  # Patches come flattened.
            width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
            made = {"pixel_values": torch.randn(32, width), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
        elif "spatial_shapes" in names:
            patches, mask = (
                torch.randn(3, 16, channels * vision.patch_size**2),
                torch.arange(16) < torch.tensor([[16], [8], [12]]),
            )
            made = {
                "pixel_values": patches,
                "pixel_attention_mask": mask.int(),
                "spatial_shapes": torch.tensor([[4, 4], [2, 4], [3, 4]]),
            }
        elif "pixel_attention_mask" in names:  # Each sample has several images.
            made["pixel_values"] = made["pixel_values"][:, None]
        elif "image_sizes" in names:
            made["image_sizes"] = torch.tensor([size] * 3)
    if "input_features" in names:
        frames = 2 * getattr(audio, "max_source_positions", 16)
        made["input_features"] = torch.randn(3, getattr(audio, "num_mel_bins", 16), frames)
        if "input_features_mask" in names:
            made["input_features_mask"] = (torch.arange(frames) < torch.tensor([[frames], [16], [24]])).long()
    if "input_values" in names:
        is_spectrogram = hasattr(audio, "num_mel_bins")
        made["input_values"] = torch.randn(3, *((audio.max_length, audio.num_mel_bins) if is_spectrogram else (4000,)))
    return {name: x.to(DEVICE) for name, x in made.items()}


def calls_for(model, side):
    """(method, arguments) for the model, and for each tower that feeds its text."""
    names, inputs = inspect.signature(model.forward).parameters, {}
    towers = [name for name in ("get_image_features", "get_audio_features") if hasattr(model, name)]
    towers = towers if isinstance(model, hf.GenerationMixin) else []
    if "input_ids" in names:
        inputs |= text(model, side)
    if "decoder_input_ids" in names:
        inputs |= {f"decoder_{name}": x[:, 2:-1] for name, x in text(model, side, (LENGTH, 5, 9)).items()}
    inputs |= {} if towers else _media(model.config, names)
    calls = [(name, _media(model.config, inspect.signature(getattr(model, name)).parameters)) for name in towers]
    return [("__call__", inputs), *calls]


def floats(result):
    return [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_floating_point()]


def answers(model, calls, select=floats):
    """Every tensor that the calls return and, with gradients on, each weight's gradient for a loss on them all."""
    model.zero_grad()
    torch.manual_seed(0)  # Some models mask their input at random.
    outputs = [x for name, inputs in calls for x in select(getattr(model, name)(**inputs))]
    if not torch.is_grad_enabled():
        return outputs
    finite = [x.nan_to_num(0, 0, 0).clamp(-1e4, 1e4).flatten() for x in outputs]
    sum((x * torch.arange(len(x), device=x.device).cos()).mean() for x in finite if len(x)).backward()
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.is_floating_point()]
    return [*outputs, torch.cat([gradient.flatten() for gradient in gradients])]


def assert_same(results, expected):
    """In float32, to a ten-thousandth of each tensor's range. A wrong mask, scale or weight moves it by a hundredth."""
    assert len(results) == len(expected) and expected
    for result, wanted in zip(results, expected, strict=True):
        assert not wanted.isnan().any()
        scale = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(result, wanted, rtol=1e-4, atol=1e-4 * scale)


def greedy(model, inputs):
    prompt = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    out = hf.GenerationMixin.generate(model, **prompt, **options, output_logits=True, return_dict_in_generate=True)
    return [out.sequences.float(), *out.logits]


def check_family(family):
    """Holds the family's main model to "eager", and to "sdpa" where it has that. Returns the operators that ran."""
    eager = build(main_class(family))
    fused, unreached = ff.fuse(copy.deepcopy(eager)), set()
    for module in eager.modules():
        if "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(module.forward).__code__.co_names:
            unreached.add(type(module))
            module.register_forward_pre_hook(lambda module, _: unreached.discard(type(module)))
    with ff.record_paths() as paths:
        for side in "left", "right":
            calls = calls_for(eager, side)
            expected = answers(eager, calls)
            assert_same(answers(fused, calls), expected)
            if not any("attention_mask" in name for name in calls[0][1]):
                break
    assert not unreached, "the inputs must reach every kind of attention"
    calls = calls_for(eager, "left")
    if eager.can_generate() and _decodes(eager):
        expected = greedy(eager, calls[0][1])
        assert_same(greedy(fused, calls[0][1]), expected)
    has_sdpa = all(model._supports_sdpa for model in eager.modules() if isinstance(model, hf.PreTrainedModel))
    is_capped = getattr(eager.config.get_text_config(), "attn_logit_softcapping", None)
    with torch.no_grad():
        default = build(type(eager), "sdpa" if has_sdpa and not is_capped else "eager")
        if default.config._attn_implementation == "eager":  # At load time a query that sees no key follows "sdpa".
            calls = calls_for(eager, None)
        expected = answers(default, calls)
        assert_same(answers(ff.fuse(default), calls), expected)
        assert_same(answers(build(type(eager), NAME), calls), expected)
    return {path.op for path in paths}


def _decodes(model):
    return "use_cache" in inspect.signature(model.forward).parameters or model.config.is_encoder_decoder


def _labels(task, inputs):
    prefix = "decoder_" if task == "seq2seq" else ""
    real, tokens = inputs[f"{prefix}attention_mask"], inputs[f"{prefix}input_ids"]
    return {"labels": torch.where(real == 1, tokens % 2 if task == "tokens" else tokens, -100).contiguous()}


def check_packing(family):
    """Holds each of the family's models that drops padding to its stock self, and sees that it does drop it."""
    tasks = {kind: heads.task_of(kind, kind.config_class()) for kind in model_classes(family)}
    assert any(tasks.values())
    for kind, task in filter(lambda pair: pair[1], tasks.items()):
        config = kind.config_class()
        stock = build(
            kind, "sdpa" if kind._supports_sdpa and not vars(config).get("attn_logit_softcapping") else "eager"
        )
        fused = ff.fuse(copy.deepcopy(stock), drop_padding=True)
        assert isinstance(fused, FusedModel) and not fused.why_padded(), (kind, ff.explain(fused))
        for side in "right", "left":
            ((method, inputs),) = calls_for(stock, side)
            real = inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()
            if kind.__name__.endswith("MultipleChoice"):
                inputs = {name: x[None] for name, x in inputs.items()}
            elif task in ("tokens", "causal", "seq2seq") and "PreTraining" not in kind.__name__:
                inputs |= _labels(task, inputs)

            def at_real_positions(result, real=real, task=task, stock=stock):
                assert result.get("pooler_output") is None or hasattr(stock, "pooler"), "it may pool any position"
                tensors = [x for name, x in result.items() if torch.is_tensor(x) and not name.startswith("encoder_")]
                return [x[real] if x.shape[:2] == real.shape and task not in heads.POOLED else x for x in tensors]

            calls = [(method, inputs)]
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                expected = answers(stock, calls, at_real_positions)
            with mock.patch.object(Packing, "pack", autospec=True, side_effect=Packing.pack) as pack:
                assert_same(answers(fused, calls, at_real_positions), expected)
            assert side == "left" or any(call.args[1].shape[-1] == WIDTH for call in pack.call_args_list), kind
        if task in ("causal", "seq2seq") and _decodes(stock):
            inputs = text(stock, "left")
            assert_same(greedy(fused, inputs), greedy(stock, inputs))


def check_graphs(family):
    """Holds the family's models, with CUDA graphs, to their stock selves. Returns the kinds of graph that ran."""
    replayed = set()
    for kind in model_classes(family):
        task = heads.task_of(kind, kind.config_class())
        if task is None or kind.__name__.endswith(("MultipleChoice", "PreTraining")):
            continue
        is_capped = vars(kind.config_class()).get("attn_logit_softcapping")
        stock = build(kind, "sdpa" if kind._supports_sdpa and not is_capped else "eager")
        if getattr(stock.config, "_experts_implementation", None) == "grouped_mm":  # On a CPU that one syncs.
            stock.set_experts_implementation("batched_mm")
        fused = ff.fuse(copy.deepcopy(stock), drop_padding=True, cuda_graphs=True)
        with graphs() as captures:
            if task == "causal":
                inputs = text(stock, "left")
                assert_same(greedy(fused, inputs), greedy(stock, inputs))
                replayed |= {"generate"} if captures else set()
            ((method, inputs),) = calls_for(stock, "right")
            inputs |= {"use_cache": False} if getattr(stock.config, "use_cache", False) else {}
            real = inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()

            def at_real_positions(result, real=real):
                return [x[real] if x.shape[:2] == real.shape else x for x in floats(result[0])]

            for training in False, True:
                with (
                    torch.set_grad_enabled(training),
                    torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
                ):
                    before, expected = len(captures), answers(stock, [(method, inputs)], at_real_positions)
                    for _ in range(3):
                        assert_same(answers(fused, [(method, inputs)], at_real_positions), expected)
                replayed |= {"training" if training else "inference"} if len(captures) > before else set()
    return replayed
