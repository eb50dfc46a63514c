"""Train one attention layer on a sequence that is split across processes.

    torchrun --standalone --nproc-per-node 2 examples/ring_attention.py

It uses NCCL where every process can have a GPU, and gloo on the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import tilewise

HEADS, HEAD_SIZE = 4, 64
WIDTH = HEADS * HEAD_SIZE


def rotate(x, positions):
    """Rotary embeddings for x of shape (tokens, heads, size)."""
    frequencies = 10_000 ** -torch.arange(0, 1, 2 / HEAD_SIZE, device=x.device)
    angles = positions[:, None, None] * frequencies
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.sinks = nn.Parameter(torch.zeros(HEADS))

    def forward(self, x, positions):
        q, k, v = self.qkv(x).unflatten(1, (3, HEADS, HEAD_SIZE)).unbind(1)
        q, k = rotate(q, positions), rotate(k, positions)
        out = tilewise.distributed.attention(q, k, v, causal=True, sinks=self.sinks, layout="bshd")
        return self.mix(out.flatten(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=5)
    config = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(device)

    torch.manual_seed(0)  # every rank starts from the same weights and data
    layer = Layer().to(device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=3e-3)

    # Only now: the first optimizer makes torch keep a group that exists, past its destruction.
    dist.init_process_group("nccl" if on_gpus else "gloo")
    x = tilewise.distributed.shard(torch.randn(config.tokens, WIDTH), dim=0).to(device)
    positions = tilewise.distributed.positions(config.tokens, device=device)

    for step in range(1, config.steps + 1):
        # This rank's share of the mean over all tokens, so shares and gradients add up.
        loss = F.mse_loss(layer(x, positions), x, reduction="sum") / (config.tokens * WIDTH)
        loss.backward()
        loss = loss.detach()
        for share in (loss, *(weight.grad for weight in layer.parameters())):
            dist.all_reduce(share)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}  loss {loss.item():.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
