"""The machine code for each kind of chip, where the interpreter would accept anything."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from tests.gpu.offline import SHARED_KIB

TENSOR_CORES = {80: "mma.sync", 86: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
SWEEPS = ("forward", "query_gradients", "key_gradients", "bias_gradient")

MAIN = [
    *(f"{chip}:{call}" for chip in (80, 90, 100) for call in ("train-128", "decode-128")),
    *("80:forward-64", "90:train-64", "100:forward-64", "80:paged-float8"),
]
# With what the main ones leave out. These may spill a little.
OTHERS = ["86:float32-forward", "86:wide", "90:bias", "80:options", "90:int8"]
OTHERS += ["90:rules", "80:rules-decode", "100:rules-decode", "90:listed-keys"]
SIZES = [(64, 32), (64, 16), (32, 64), (128, 64), (48, 48), (32, 32), (80, 24)]
TWO_WIDTHS = [
    *(f"90:forward/float32/{size}/{value_size}" for size, value_size in SIZES),
    *(f"90:forward/bfloat16/{size}/{value_size}" for size, value_size in SIZES[::3]),
    "90:train/float32/64/32",
]
# The tiles that ptxas 12.8 miscompiles, as if no rule kept the kernel from them.
UNGUARDED = """
from unittest import mock
from tests.gpu import offline
from tilewise.gpu import geometry, launch, tiles

def unset():
    kernels = offline.kernels(90, offline.named("forward/float32/64/32"))
    return sum(len(offline.report(kernel)["unset"]) for kernel in kernels)

with mock.patch.object(geometry.Geometry, "tiles", lambda *_: tiles.FLOAT32["forward"][64]):
    with mock.patch.object(launch.Launch, "usable", True):
        print(unset())
    print(unset())
"""
# Each kernel is its own signature here, which a launch compares with that of its arguments.
SIGNATURES = """
import json, torch
from tests.gpu import offline
from tilewise.gpu import launch

launch._compile, launch.Launch.usable, results = lambda *signature: signature, True, []

def compare(self, *arrays):
    right = self.compiled == launch._compile_for(self.spec, arrays, self._chip)
    results.append((self.spec.kernel.__name__, right))

mask, odd = torch.empty(1024, 1024, dtype=torch.bool), torch.empty(1024, 1025)[:, 1:]
variants = [{"dropout": 0.1, "broadcast_dropout": x} for x in (True, False)]
variants += [{"mask": x} for x in (mask, mask.T, mask[:1])] + [{"bias": x} for x in (odd, odd.T)]
variants += [{"scale": 1}, {"scale": -0.5}, {"softcap": 3}, {"window": 1}, {"k_range": (0, [7, 9])}]
calls = [*offline.CALLS.values(), *(offline.dense(64, train=True, **x) for x in variants)]
for capability in 80, 90:
    for call in calls:
        offline.run(capability, call, compare)
print(len(results))
print(json.dumps([name for name, right in results if not right]))
"""


def without_interpreter(*arguments):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=root)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@functools.cache
def kernels():
    return without_interpreter("-m", "tests.gpu.offline", *MAIN, *OTHERS, *TWO_WIDTHS)


def kernels_of(call):
    return [kernel for kernel in kernels() if kernel["call"] == call]


def working(call):
    """The kernels that multiply, less those that only stand behind a Hopper kernel."""
    names = [kernel["kernel"] for kernel in kernels_of(call)]
    chosen = [f"hopper_{name}" if f"hopper_{name}" in names else name for name in SWEEPS]
    return [kernel for kernel in kernels_of(call) if kernel["kernel"] in chosen]


@pytest.mark.parametrize("call", MAIN + OTHERS)
def test_kernels_use_the_tensor_cores_and_fit_in_shared_memory(call):
    chip = int(call.split(":")[0])
    assert working(call)
    assert all(kernel["products"] for kernel in working(call))
    assert max(kernel["shared"] for kernel in kernels_of(call)) <= SHARED_KIB[chip] << 10


@pytest.mark.parametrize("call", MAIN)
def test_main_kernels_load_asynchronously_and_do_not_spill(call):
    assert [kernel for kernel in kernels_of(call) if kernel["spilled"]] == []
    assert all(kernel["asynchronous"] for kernel in working(call))


@pytest.mark.parametrize("chip", [80, 90, 100])
def test_training_uses_each_chips_own_product(chip):
    products = [kernel["products"] for kernel in working(f"{chip}:train-128")]
    assert products == [[TENSOR_CORES[chip]]] * 3


def test_hopper_trains_with_its_own_kernels_whose_groups_release_slots_together():
    for call, count in ("90:train-64", 3), ("90:train-128", 3), ("90:bias", 4):
        assert [kernel["kernel"][:6] for kernel in working(call)] == ["hopper"] * count
        assert not any(kernel["unguarded"] for kernel in working(call))


@pytest.mark.parametrize("call", [call for call in MAIN + OTHERS + TWO_WIDTHS if "90:" in call])
def test_no_descriptor_is_built_from_registers_that_were_never_set(call):
    assert working(call)
    assert [kernel["unset"] for kernel in kernels_of(call) if kernel["unset"]] == []


@pytest.mark.skipif(triton.__version__ != "3.6.0", reason="needs this fault of this assembler")
def test_a_miscompiled_kernel_is_found_and_replaced():
    unchecked, checked = without_interpreter("-c", UNGUARDED)
    assert unchecked > 0
    assert checked == 0


def test_a_launch_never_gets_a_kernel_that_was_compiled_for_other_arguments():
    launches, mistaken = without_interpreter("-c", SIGNATURES)
    assert launches > 300 and mistaken == []
