"""Our names in the attention, mask and experts registries of `transformers`."""

NAME = "fusedformer"
# The same attention on a model that was "eager". It differs from "sdpa" in a few corners, which `stock.py` lists.
EAGER_NAME = "fusedformer_eager"
NAMES = (NAME, EAGER_NAME)
