"""`bench --model`: loads a Hugging Face model, makes a realistic input for it, and calls `ff.compare`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.benchmarks.harness.clock import DEVICE, ON_GPU
from fusedformer.benchmarks.workloads.masks import ragged_lengths
from fusedformer.benchmarks.workloads.work import DTYPES
from fusedformer.quantize import check_scheme

BATCH, LENGTH, DTYPE = (16, 512, "bf16") if ON_GPU else (4, 128, "fp32")
AUDIO_SECONDS = 10
IGNORED_LABEL = -100


class Unusable(Exception):
    """The model cannot be loaded, or run with these options. The message is one line."""


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    """transformers, the hub and safetensors raise many kinds of error, and their messages run to many lines."""
    try:
        yield
    except Unusable:
        raise
    except Exception as error:
        line = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unusable(f"{problem}: {''.join(filter(str.isprintable, line))}") from error


def run(name: str, batch: int | None, length: int | None, dtype: str | None, train: bool, scheme: Any = None) -> str:
    """The report on a model from the hub or a folder, under a line that describes the input."""
    dtype = DTYPE if dtype is None else dtype
    if dtype not in DTYPES:
        raise Unusable(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    if scheme is not None:
        with _failing_as("cannot quantise"):
            check_scheme(scheme)
        if train:
            raise Unusable("a quantised model cannot be trained, so --scheme does not go with --train")
    # As in the workloads, a model trains with float32 weights under autocast.
    model = load(name, torch.float32 if train else DTYPES[dtype])
    torch.manual_seed(0)
    with torch.autocast(DEVICE.type, DTYPES[dtype], enabled=train and dtype != "fp32"):
        with _failing_as(f"{name!r} does not run, unfused, on the input made for it (ff.compare takes your own)"):
            inputs = make_inputs(model, batch or BATCH, length, train)
            with torch.no_grad():
                model(**inputs)
        masks = [x for key, x in inputs.items() if key.endswith("attention_mask")]
        report = ff.compare(model, kwargs=inputs, train=train, scheme=scheme, drop_padding=bool(masks))
    shapes = ", ".join(f"{key} {list(x.shape)}" for key, x in inputs.items() if "input" in key or "pixel" in key)
    if masks:
        padding = torch.cat([mask.flatten() for mask in masks]).eq(0).float().mean()
        shapes += f"; {padding:.0%} of the tokens are padding, with drop_padding=True"
    title = name if name.isprintable() else repr(name)
    return f"{title}: {type(model).__name__} in {dtype}\nInput: {shapes}\n\n{report}"


def load(name: str, dtype: torch.dtype) -> Any:
    """The architecture that the config names, with its head, or else the base model. No code of the model's runs."""
    try:
        import transformers
    except ImportError:
        raise Unusable("--model needs transformers: pip install transformers") from None
    is_path = not name or name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists()
    if is_path and not (Path(name) / "config.json").is_file():
        raise Unusable(f"cannot load {name!r}: it is not a folder with a config.json")
    transformers.logging.disable_progress_bar()
    with _failing_as(f"cannot load {name!r}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, architecture, None) for architecture in config.architectures or ())
        kinds = (kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel))
        kind: Any = next(kinds, transformers.AutoModel)
        return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(DEVICE)


def make_inputs(model: Any, batch: int, length: int | None, train: bool) -> dict[str, Any]:
    """Random images, audio or ragged text, as the model takes them."""
    config, takes, main = model.config, inspect.signature(model.forward).parameters, model.main_input_name
    inputs = {}
    # Models like CLIP need both halves. Those that write about images get text alone, as an image needs their prompt.
    is_dual = {"input_ids", "pixel_values", "return_loss"} <= takes.keys()
    if main == "pixel_values" or is_dual:
        inputs["pixel_values"] = _images(model, batch)
    elif main in ("input_features", "input_values"):
        inputs[main] = _audio(model, batch)
    elif main != "input_ids":
        raise Unusable(f"cannot make the {main} that {type(model).__name__} takes; call ff.compare with your own")
    if has_text := main == "input_ids" or is_dual:
        inputs["input_ids"], inputs["attention_mask"] = _text(config, batch, length, decoder=False)
    if has_target := config.is_encoder_decoder and "decoder_input_ids" in takes:
        longest = max(1, inputs["input_ids"].shape[1] // 4) if has_text else length
        inputs["decoder_input_ids"], inputs["decoder_attention_mask"] = _text(config, batch, longest, decoder=True)
    if length and not (has_text or has_target):
        raise Unusable(f"--length does not apply to {type(model).__name__}, which takes no text")
    if train and (has_text or has_target) and "labels" in takes and model.get_output_embeddings() is not None:
        side = "decoder_" * has_target
        inputs["labels"] = inputs[f"{side}input_ids"].masked_fill(inputs[f"{side}attention_mask"] == 0, IGNORED_LABEL)
    inputs = {key: x.to(DEVICE, model.dtype if x.is_floating_point() else None) for key, x in inputs.items()}
    return inputs | ({"use_cache": False} if train and "use_cache" in takes else {})


def _text(config: Any, batch: int, length: int | None, decoder: bool) -> tuple[Tensor, Tensor]:
    """Tokens and their mask, padded on the right to the longest sequence, as a tokenizer gives them."""
    text = config.get_text_config(decoder=decoder or None)
    limit = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 0
    if length and 0 < limit < length:
        raise Unusable(f"--length {length} is more than the model's {limit} positions")
    length = length or (min(LENGTH, limit) if limit > 0 else LENGTH)
    lengths = ragged_lengths(batch, length).long()
    lengths[lengths.argmax()] = length
    real = torch.arange(length) < lengths[:, None]
    settings = text.to_dict() | config.to_dict()
    special = [value for key, value in settings.items() if "_token_" in key and type(value) is int]
    ordinary = torch.tensor(sorted(set(range(text.vocab_size)) - set(special)))
    tokens = ordinary[torch.randint(len(ordinary), (batch, length))]
    if (end := getattr(text, "eos_token_id", -1)) in range(text.vocab_size):  # Some heads read this token.
        tokens[torch.arange(batch), lengths - 1] = end
    if getattr(text, "pad_token_id", None) not in range(text.vocab_size):  # A decoder's classifier needs one.
        text.pad_token_id = 0
    return tokens.masked_fill(~real, text.pad_token_id), real.long()


def _images(model: Any, batch: int) -> Tensor:
    """At the size that the model's preprocessor crops to, or else at the config's."""
    from transformers import ImageProcessingMixin

    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)
    size = getattr(config, "image_size", 224)
    with suppress(OSError):
        processor, _ = ImageProcessingMixin.get_image_processor_dict(model.name_or_path)
        size = (processor.get("do_center_crop") and processor.get("crop_size")) or size
    size = [size["height"], size["width"]] if isinstance(size, dict) else [size] * 2 if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(batch, *frames, getattr(config, "num_channels", 3), *size)


def _audio(model: Any, batch: int) -> Tensor:
    """Noise through the model's feature extractor. Without one: Whisper's spectrogram, or samples at 16 kHz."""
    from transformers import AutoFeatureExtractor

    config = model.config
    with suppress(OSError):
        extractor = AutoFeatureExtractor.from_pretrained(model.name_or_path, trust_remote_code=False)
        clips = list(0.1 * torch.randn(batch, AUDIO_SECONDS * extractor.sampling_rate).numpy())
        return extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt")[model.main_input_name]
    if model.main_input_name == "input_features":
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return torch.randn(batch, AUDIO_SECONDS * 16000)
