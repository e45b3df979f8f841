"""Runs pytest with real `cuda` tensors and no GPU. It needs a build of PyTorch for CUDA 13, and a C compiler.

PyTorch's own allocator, streams, generators, autocast and CUDA graphs run on the stand-in runtime. That shows a tensor
on the wrong device, a sync, a capture that CUDA would refuse, and a graph that reads freed or reused memory.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]
# The first has the headers of PyTorch's own runtime, and Triton's wheel the few that those include.
HEADERS = PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"

with tempfile.TemporaryDirectory() as folder:
    library = Path(folder, "libcuda.so.1")
    flags = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", *(f"-I{headers}" for headers in HEADERS)]
    subprocess.run(["cc", *flags, HERE / "runtime.c", "-o", library], check=True)
    environment = {"LD_PRELOAD": str(library), "TRITON_INTERPRET": "1", "PYTHONPATH": str(HERE.parent)}
    command = [sys.executable, "-P", "-m", "pytest", "-p", "stand_in_gpu.plugin", *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=os.environ | environment).returncode)
