"""Whole models on the kernels: an encoder, a language model and an encoder-decoder."""

from .architectures import CausalLM, Encoder, Seq2SeqLM
from .config import Config

__all__ = ["CausalLM", "Config", "Encoder", "Seq2SeqLM"]
