"""The one GEMM main loop, its tiles, and `linear`."""
