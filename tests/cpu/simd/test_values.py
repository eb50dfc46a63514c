import operator

import numpy as np
import pytest

from tilewise.cpu.simd import values
from tilewise.cpu.simd.values import F32, F64, I32, I64, U8

COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
FLOATS = [0.0, -0.0, 1.0, -2.5, 0.1, 1e30, 1e-40, np.inf, -np.inf, np.nan]


def pairs(numbers, dtype):
    return [x.ravel() for x in np.meshgrid(*[np.array(numbers).astype(dtype)] * 2)]


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (np.float32, ["add", "sub", "mul", "truediv"]),
        (np.int32, ["add", "sub", "mul", "and_", "or_", "xor"]),
        (np.uint32, ["add", "sub", "mul"]),
    ],
)
def test_operators_agree_with_numpy(host, dtype, names):
    a, b = pairs(FLOATS if dtype is np.float32 else [0, 1, -1, 77, 2**31 - 1, -(2**31)], dtype)
    for function in (getattr(operator, name) for name in names):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(host.map(function, a, b), function(a, b))
    for function in (getattr(operator, name) for name in COMPARISONS):
        flags = host.map(lambda x, y, f=function: f(x, y).to(U8), a, b, to=np.uint8)
        np.testing.assert_array_equal(flags, function(a, b))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_shifts_and_conversions_follow_the_sign_of_the_type(host, dtype):
    x = np.array([0, 5, -5, -(2**31)]).astype(dtype)
    np.testing.assert_array_equal(host.map(lambda x: x >> 2, x), x >> 2)
    np.testing.assert_array_equal(host.map(lambda x: x.to(I64), x, to=np.int64), x)
    np.testing.assert_array_equal(host.map(lambda x: x.to(F64), x, to=np.float64), x)


def test_a_python_number_on_the_left_keeps_its_side(host):
    assert host.map(lambda x: 3 / (1 - x), np.array([0.5, 3.0])).tolist() == [6.0, -1.5]


def test_a_python_number_is_rounded_or_wrapped_to_the_traced_type(host):
    assert host.map(lambda x: x + 0.1, np.zeros(1, np.float32)) == np.float32(0.1)
    assert host.map(lambda x: x + 0.1, np.zeros(1)) == 0.1
    assert host.map(lambda x: x | 0xFFFF0000, np.ones(1, np.uint32)) == 0xFFFF0001
    assert host.map(lambda x: x + x[1], np.arange(2, dtype=np.int32)).tolist() == [1, 2]


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_maximum_and_minimum_give_their_second_argument_beside_a_nan(machine, name):
    a, b = pairs(FLOATS, np.float32)
    expected = np.where(np.isnan(a), b, getattr(np, name)(a, b))
    np.testing.assert_array_equal(machine.map(getattr(values, name), a, b), expected)


def test_rounding_up_is_the_same_for_traced_and_numpy_integers(host):
    n = np.arange(20)
    assert values.round_up(n, 6).tolist() == [0] + [6] * 6 + [12] * 6 + [18] * 6 + [24]
    np.testing.assert_array_equal(host.map(lambda n: values.round_up(n, 6), n), -(-n // 6) * 6)


def test_a_traced_value_has_no_truth(host):
    with pytest.raises(TypeError, match="no truth while tracing"):
        host.run(lambda x: x[0] < 1 or None, np.zeros(1))


def test_types_do_not_mix_silently(host):
    with pytest.raises(AssertionError, match="i32 where float is needed"):
        host.run(lambda x: x[0].to(F32) + x[0].to(I32), np.zeros(1))
