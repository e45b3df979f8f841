"""A workload whose peers misbehave. It lives here so that the benchmark's worker processes can import it."""

import os
import time
from dataclasses import dataclass

import torch

from fusedformer.benchmarks.workloads.blocks import AddNorm
from fusedformer.benchmarks.workloads.work import Provider


@dataclass(frozen=True, kw_only=True)
class Unruly(AddNorm):
    def peers(self):
        honest = self.calling(self.textbook())

        def fills_memory(x):
            raise torch.OutOfMemoryError("CUDA out of memory")

        return {
            "default": Provider(honest),
            "slow": Provider(lambda x: time.sleep(0.03) or honest(x)),
            "wrong": Provider(lambda x: -honest(x)),
            "raises": Provider(lambda x: 1 / 0),
            "fills-memory": Provider(fills_memory, bulky=True),
            "dies": Provider(lambda x: os._exit(1)),
            "hangs": Provider(lambda x: time.sleep(600)),
            "compiles": Provider(honest, compiled=True),
        }
