"""CUDA graphs, for calls so small that the GPU would wait for Python."""

from .store import Graphs

__all__ = ["Graphs"]  # Pickles name it here.
