import os
import subprocess
import sys

import pytest
import torch

import tilewise
from examples import ring_attention
from tests.distributed.ranks import LOOPBACK, PATIENCE

# A group that outlives the example aborts it only now and then, so look for the group itself.
RUN_AND_LOOK_FOR_A_GROUP = f"""
import runpy, weakref, torch.distributed as dist
groups, destroy = weakref.WeakSet(), dist.destroy_process_group
dist.destroy_process_group = lambda: (groups.add(dist.group.WORLD), destroy())
runpy.run_path({ring_attention.__file__!r}, run_name="__main__")
assert not groups and not dist.is_initialized(), "gloo's threads run on into Python's shutdown"
"""


def test_two_ranks_under_torchrun_learn_what_one_process_learns(monkeypatch):
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    command += ["--local-addr=127.0.0.1", "--no-python", sys.executable]
    command += ["-c", RUN_AND_LOOK_FOR_A_GROUP, "--tokens=101", "--steps=2"]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE)

    monkeypatch.setattr(tilewise.distributed, "attention", tilewise.attention)
    torch.manual_seed(0)
    layer, x = ring_attention.Layer(), torch.randn(101, ring_attention.WIDTH)
    optimizer, expected = torch.optim.Adam(layer.parameters(), lr=3e-3), []
    for _ in range(2):
        loss = torch.nn.functional.mse_loss(layer(x, torch.arange(101)), x)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses == pytest.approx(expected, abs=1e-5)
