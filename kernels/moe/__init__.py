"""A mixture of experts, as grouped GEMMs on the feed-forward kernels."""
