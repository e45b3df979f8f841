"""Benchmarks, profiling, tuning and offline compilation."""
