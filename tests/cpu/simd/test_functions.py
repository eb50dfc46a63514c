import math

import numpy as np
import pytest

from tilewise.cpu.simd import functions, integers
from tilewise.cpu.simd.values import I64

EXACT = {
    **{name: getattr(np, name) for name in ("floor", "sqrt", "exp", "exp2", "sin", "cos")},
    **{name: getattr(np, name) for name in ("log", "log2", "log1p")},
    "erf": lambda x: np.array([math.erf(float(y)) for y in x]),
}


def everywhere(dtype):
    """Of either sign and every exponent, densely near 0, and the special values."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = 2 ** rng.uniform(np.log2(info.smallest_subnormal), info.maxexp - 0.01, 4000)
    special = [0, 0.5, 1, 2, 1024, info.max, info.smallest_subnormal, np.inf, np.nan]
    x = np.concatenate([sizes, rng.uniform(0, 8, 4000), rng.uniform(0, 800, 2000), special])
    return np.concatenate([x, -x]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_each_function_is_within_a_few_ulps_for_every_argument(machine, name, dtype):
    x = everywhere(dtype)
    actual = machine.map(getattr(functions, name), x)
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.float64)).astype(dtype)
        finite = np.isfinite(expected)
        error = np.abs(actual - expected) / np.spacing(np.abs(expected) / 2)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(actual[x == 0]), np.signbit(expected[x == 0]))
    # Near a root far from 0, a sine is exact only to an ulp of 1.
    near_root = name in ("sin", "cos") and (np.abs(actual - expected) < 1e-18) & (np.abs(x) > 1)
    assert ((error <= (0 if name in ("floor", "sqrt") else 6)) | near_root)[finite].all()


def test_the_float32_logarithm_is_rounded_correctly_at_whole_numbers(machine):
    x = np.arange(1, 20_000, dtype=np.float32) / 8
    expected = np.log(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(machine.map(functions.log, x), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_division_rounds_down_and_never_traps(machine, dtype):
    info = np.iinfo(dtype)
    values = [0, 1, -1, 2, -2, 7, -7, 12345, info.max, info.max - 1, info.min, info.min + 1]
    x, y = (np.array(v, dtype).ravel() for v in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = np.divmod(x, y)
    for i in range(2):
        actual = machine.map(lambda x, y, i=i: integers.divide(x, y)[i], x, y)
        np.testing.assert_array_equal(actual, expected[i])


def test_a_float_saturates_as_an_integer(machine):
    x = np.array([0.9, -0.9, -2.5, 2.0**62, 2.0**63, -1e30, np.inf, np.nan], np.float32)
    actual = machine.map(lambda x: integers.truncate(x, I64), x, to=np.int64)
    assert actual.tolist() == [0, 0, -2, 2**62, 2**63 - 1, -(2**63), 2**63 - 1, 0]
