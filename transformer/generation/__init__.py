"""The decoding loop that `ff.models` and Hugging Face models share."""
