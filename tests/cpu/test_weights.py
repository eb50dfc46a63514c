"""The kernels for the weights on other targets, with every array against an unreadable page."""

import ml_dtypes
import numpy as np
import pytest

import tilewise
from tests.behaviour.test_weights import HALF, PLAIN, assert_accurate, drawn, formula, run, widened
from tests.cpu.dry import dry_run
from tests.cpu.listing import Listing
from tests.cpu.test_assembly import triple
from tilewise.cpu.simd.targets import TARGETS


@pytest.mark.parametrize(("target", "structure"), [("avx512", PLAIN), ("amx", HALF)], ids=str)
def test_any_mix_of_options_sizes_and_strides(fenced_backend, choose_target, target, structure):
    choose_target(target)
    for case, rng in drawn(fenced_backend, structure, 4):
        weights = run(tilewise.attention_weights, case, fenced_backend, rng)
        assert_accurate(weights, formula(widened(case)), formula(case), case.q.dtype, case)


def test_no_kernel_calls_outside_itself():
    """LLVM could turn the loops that fill a row into calls of `memset`."""
    q, mask = np.zeros((2, 64, 16), ml_dtypes.bfloat16), np.ones((64, 64), bool)
    launches = dry_run(tilewise.attention_weights, q, q, mask=mask)
    code = Listing.of_kernel(launches["weights"], TARGETS["neon"], triple("neon", "macos"))
    assert not code.outside_symbols()
