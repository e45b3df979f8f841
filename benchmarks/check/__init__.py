"""`fusedformer gpu-check`: `command.py` runs the stages of `testing.py` and `measuring.py` on one `run.py`."""
