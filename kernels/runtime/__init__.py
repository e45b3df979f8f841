"""What every kernel family needs on the host: choosing a path, launching, and meeting PyTorch's tracers."""
