"""Checks and times workloads: `session.py` drives a pool of `worker.py` processes, each holding a `station.py`."""
