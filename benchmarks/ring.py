"""How ring attention scales: causal, forward and backward, on single-threaded ranks over loopback.

    python benchmarks/ring.py --ranks 2 4

The first row is plain `tilewise.attention` on one thread. A row's time is its best round's, between
two barriers, and means little with more ranks than idle cores. Its memory is the growth of the
largest rank's resident peak in the first round, with inputs and gradients.
"""

import argparse
import os
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import tilewise


def peak_bytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def run_rank(rank, ranks, config, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank)
    attention = tilewise.distributed.attention if ranks > 1 else tilewise.attention

    def timed_step(tokens):
        shape = config.heads, len(tilewise.distributed.positions(tokens)), config.head_size
        *inputs, d_out = (torch.randn(shape, dtype=getattr(torch, config.dtype)) for _ in range(4))
        dist.barrier()
        start = time.perf_counter()
        attention(*(x.requires_grad_() for x in inputs), causal=True).backward(d_out)
        dist.barrier()
        return time.perf_counter() - start

    timed_step(64 * ranks)  # compiles the kernels
    before = peak_bytes()
    rounds = [(timed_step(config.tokens), peak_bytes() - before) for _ in range(config.rounds)]
    figures = torch.tensor(rounds, dtype=torch.float64).amin(0)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        torch.save(figures, folder / "figures")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    config = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback

    print(f"{config.tokens} tokens, {config.heads} heads of {config.head_size}, {config.dtype}")
    print("ranks  seconds  speed-up  MiB a rank")
    alone = None
    for ranks in sorted({1, *config.ranks}):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (ranks, config, Path(folder)), ranks)
            seconds, growth = torch.load(Path(folder) / "figures").tolist()
        alone = alone or seconds
        print(f"{ranks:5}{seconds:9.3f}{alone / seconds:9.2f}x{growth / 2**20:12.0f}", flush=True)


if __name__ == "__main__":
    main()
