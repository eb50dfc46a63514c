"""Every code of each stored type, and every place at which rounding to it changes its mind."""

import ml_dtypes
import numpy as np
import pytest

from tilewise.cpu.simd import casts
from tilewise.cpu.simd.values import F32, F64, I8

SMALL_FLOATS = ["bfloat16", "float16", "float8_e4m3fn"]
TINY = np.finfo(np.float32).smallest_normal

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in cast")


def every(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def hard_to_round():
    """Each float32 whose low 12 bits are 0, 1 or all ones: any code or tie, and its neighbours."""
    high = np.arange(2**20, dtype=np.uint32) << 12
    return np.concatenate([high, high + 1, high + 0xFFF]).view(np.float32)


def assert_same(actual, expected):
    """Bit for bit, so with the sign of a zero; but any NaN is as good as another."""
    bits = f"u{expected.itemsize}"
    same = actual.view(bits) == expected.view(bits)
    wrong = ~np.where(np.isnan(expected), np.isnan(actual), same)
    assert not wrong.any(), (actual[wrong], expected[wrong])


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, "int8"])
@pytest.mark.parametrize(("real", "to"), [(F32, np.float32), (F64, np.float64)])
def test_widening_is_exact_for_every_code(machine, dtype, real, to):
    def widen(x):
        return casts.widen(x.view(casts.STORAGE[dtype]), dtype, real)

    codes = every(dtype)
    wide = machine.map(widen, codes, to=to, lanes=machine.lanes(to))
    with np.errstate(invalid="ignore"):
        unit = casts.FLOAT8_UNIT if dtype == "float8_e4m3fn" else 1
        assert_same(wide * unit, codes.astype(np.float32).astype(to))


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_narrowing_rounds_to_nearest_even(machine, dtype):
    x = hard_to_round()
    if dtype == "float8_e4m3fn":
        x = x[~(np.abs(x) > 448)]
    narrowed = machine.map(lambda x: casts.narrow(x, dtype), x, to=dtype)
    if dtype == "bfloat16" and machine.target.has("avx512bf16"):
        x = np.where(np.abs(x) < TINY, np.copysign(np.float32(0), x), x)  # as the instruction does
    assert_same(narrowed, x.astype(dtype))


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_every_normal_code_comes_back_from_float64(machine, dtype):
    codes = every(dtype)
    codes = codes[~(np.abs(codes.astype(np.float32)) < TINY)]
    narrowed = machine.map(lambda x: casts.narrow(x, dtype), codes.astype(np.float64), to=dtype)
    assert_same(narrowed, codes)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_int8_rounds_halves_to_even(machine, real):
    halves = np.arange(-254, 255).astype(real) / 2
    x = np.concatenate([halves, np.nextafter(halves, real(200)), np.nextafter(halves, real(-200))])
    narrowed = machine.map(lambda x: casts.narrow(x, "int8").view(I8), x, to=np.int8)
    np.testing.assert_array_equal(narrowed, np.rint(x))


def test_a_pair_has_its_first_number_in_the_low_half(machine):
    x = hard_to_round()[::7]
    a = x[~(np.abs(x) < TINY)]
    b = np.random.default_rng(0).permutation(a)
    pairs = machine.map(casts.round_to_pairs, a, b, to=np.uint32)
    expected = np.stack([a, b], 1).astype(ml_dtypes.bfloat16).ravel()
    assert_same(pairs.view(ml_dtypes.bfloat16), expected)


def test_dot_pairs_adds_both_products_to_the_total(machine):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (2, 1000, 2))  # exact in bfloat16, and their sums in float32
    total = rng.integers(-9999, 9999, 1000).astype(np.float32)
    words = (x.astype(ml_dtypes.bfloat16).view(np.uint32).ravel() for x in (a, b))
    result = machine.map(casts.dot_pairs, *words, total, to=np.float32)
    np.testing.assert_array_equal(result, total + (a * b).sum(1))
