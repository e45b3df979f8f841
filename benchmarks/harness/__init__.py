"""Checks and times workloads: `session.py` drives worker processes, each of which holds a `CaseRunner`."""
