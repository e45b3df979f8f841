"""Pieces of kernels that several families share."""
