"""The real machine code of the targets that this machine may lack, against the oracle.

`make emulated` runs this file. It needs the emulators, so the usual suite leaves it out.
"""

import ctypes
import functools
from dataclasses import dataclass

import pytest
import torch

import tilewise
from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.draw import Structure, cached_case, dense_case, packed_case
from tests.cpu.fence import FencedBackend
from tests.emulated.bochs import Bochs
from tests.emulated.qemu import Qemu
from tilewise.arrays import plans
from tilewise.cli.check import gradients, variants
from tilewise.cpu import backend, launch
from tilewise.cpu.compiler import Compiled
from tilewise.cpu.kernels.task import trace_thread
from tilewise.cpu.simd.targets import TARGETS

# For each target, the dtypes in which it differs from the one before.
ON_EACH_TARGET = pytest.mark.parametrize(
    ("target", "dtype"),
    [
        pytest.param("neon", "float32", id="arm-neon"),
        pytest.param("neon", "float16", id="arm-neon-float16"),
        pytest.param("neon", "bfloat16", id="arm-neon-bfloat16"),
        pytest.param("neon_bf16", "bfloat16", id="arm-neon_bf16"),
        pytest.param("avx512", "float32", id="x86-avx512"),
        pytest.param("avx512_bf16", "bfloat16", id="x86-avx512_bf16"),
        pytest.param("amx", "bfloat16", id="x86-amx"),
    ],
)


@dataclass(frozen=True)
class EmulatedBackend(FencedBackend):
    interpreted = True  # for its small sizes


@pytest.fixture(autouse=True)
def emulate(target, tmp_path, monkeypatch):
    """Every kernel is compiled for `target`, and runs in its emulator on one thread."""
    emulator, launches, errors = (Qemu if "neon" in target else Bochs)(tmp_path), [], []

    @functools.cache
    def compiled(kernel, structure):
        scratch = []
        address = emulator.compile(
            lambda argument: scratch.append(trace_thread(kernel, structure, argument)),
            structure.target,
        )

        def run(argument):
            launches.append(kernel)
            try:
                emulator.call(address, argument)
            except Exception as error:  # it cannot be raised through the prologue
                errors.append(error)

        return Compiled(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run), scratch[0])

    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(backend, "current_target", lambda: TARGETS[target])
    monkeypatch.setattr(launch, "compiled", compiled)
    tilewise.set_num_threads(1)
    yield
    tilewise.set_num_threads(None)
    if errors:
        raise errors[0]
    assert launches


@ON_EACH_TARGET
@pytest.mark.parametrize(
    "shape", [(64, 64), (33, 17, ("mask", "bias", "dropout"))], ids=["plain", "odd"]
)
def test_any_mix_of_options_sizes_and_strides(target, dtype, shape):
    fenced, structure = EmulatedBackend(), Structure(getattr(torch, dtype), *shape)
    for rng in fenced.generators(3, target, structure):
        for draw in dense_case, packed_case, cached_case:
            check_forward(fenced, draw(rng, structure, fenced), rng)
        check_gradients(fenced, dense_case(rng, structure, fenced), rng)


@ON_EACH_TARGET
@pytest.mark.parametrize("variant", variants.VARIANTS)
def test_the_results_of_tilewise_check(target, dtype, variant):
    assert (record := variants.check(variant, dtype, "cpu", 0))["ok"], record


@ON_EACH_TARGET
@pytest.mark.parametrize("variant", gradients.NAMES)
def test_the_gradients_of_tilewise_check(target, dtype, variant):
    assert (record := gradients.check(variant, dtype, "cpu", 0))["ok"], record
