"""One causal attention layer, trained on a sequence that is split across processes.

torchrun --nproc-per-node 2 examples/long_sequence.py

Each process takes a GPU if there are enough, and the CPU otherwise.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fusedformer as ff

HEADS, KV_HEADS, DIM = 8, 2, 64
WIDTH = HEADS * DIM
MASK = ff.Mask(causal=True, window=(1023, 0))  # of the whole sequence


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, split: bool = True) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (-1, DIM)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        out = (ff.distributed.attention if split else ff.attention)(q, k, v, MASK)
        return self.out(out.transpose(1, 2).flatten(2))


def train(device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank makes the same sequence, and keeps its own piece
    whole = torch.randn(1, ranks * (32768 if device.type == "cuda" else 1024), WIDTH, device=device)
    piece = whole.chunk(ranks, dim=1)[rank]
    layer = Layer().to(device)
    with torch.no_grad():
        error = (layer(piece) - layer(whole, split=False).chunk(ranks, dim=1)[rank]).abs().max()
    print(f"rank {rank}: {piece.shape[1]} of {whole.shape[1]} tokens, {error:.1e} from the unsplit result")

    model = DistributedDataParallel(layer)  # averages the pieces' gradients, as a mean loss needs
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(3):
        loss = nn.functional.mse_loss(model(piece), piece)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total / ranks:.4f}")


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    train(device)
    dist.destroy_process_group()  # after the DDP model is gone: freeing that last can hang gloo


if __name__ == "__main__":
    main()
