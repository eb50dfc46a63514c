import ml_dtypes
import numpy as np
import pytest

from tilewise.cpu.simd.elementary import EXP_DEGREE, exp, log, tanh

REALS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def ulps(actual, function, x):
    """The error in units of the last place. NumPy's own adds up to one where long is double."""
    exact = function(x.astype(np.longdouble))
    return np.abs(actual - exact) / np.spacing(np.abs(exact).astype(x.dtype))


def between(low, high, dtype):
    """Positive numbers, spread evenly over the exponents and evenly over the range."""
    spread = np.geomspace(low, high, 20_000), np.linspace(low, high, 20_000)
    return np.concatenate(spread).astype(dtype)


def nans(dtype):
    """Of either sign, quiet and signalling, with each bit and with random bits in the payload."""
    info, bits = np.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    random = np.random.default_rng(0).integers(1, 2**info.nmant, 4000)
    payloads = np.concatenate([2 ** np.arange(info.nmant), [2**info.nmant - 1], random])
    infinities = np.array([[np.inf], [-np.inf]], dtype).view(bits)
    return (infinities | payloads.astype(bits)).ravel().view(dtype)


def flush_point(dtype):
    return np.log(float(np.finfo(dtype).smallest_normal) * 2**15)


@REALS
def test_exp_is_within_a_few_ulps_plus_the_rounding_of_its_argument(machine, dtype):
    x = -between(1e-20, -flush_point(dtype) - 0.01, dtype)
    error = ulps(machine.map(exp, x), np.exp, x)
    fused = machine.target.name != "portable"  # then only log2(e) is rounded, not x times it
    assert (error <= 3 + np.abs(x) * (0.25 if fused else 1.25)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_shorter_polynomial_stays_well_below_its_dtypes_rounding(machine, dtype):
    x = -between(1e-6, 70, np.float32)
    result = machine.map(lambda x: exp(x, EXP_DEGREE[dtype]), x)
    rounding = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(result, np.exp(x.astype(float)), rtol=rounding / 16)


@pytest.mark.parametrize("name", EXP_DEGREE)
def test_exp_at_its_edges(machine, name):
    dtype = np.float64 if name == "float64" else np.float32
    info, edge = np.finfo(dtype), flush_point(dtype)
    groups = [
        np.array([0.0, -0.0, -info.smallest_subnormal, -info.smallest_normal], dtype),
        np.append(-between(0.01 - edge, info.max / 2, dtype), dtype([info.min, -np.inf])),
        np.linspace(edge - 1, 0, 20_000, dtype=dtype),
        nans(dtype),
    ]
    results = machine.map(lambda x: exp(x, EXP_DEGREE[name]), np.concatenate(groups))
    ones, flushed, weights, undefined = np.split(results, np.cumsum([len(x) for x in groups[:-1]]))
    assert (ones == 1).all()
    assert not flushed.any() and not np.signbit(flushed).any()
    assert weights.max() == 1 and weights[weights != 0].min() >= 2**14 * info.smallest_normal
    assert np.isnan(undefined).all()


@REALS
def test_tanh_is_odd_and_within_a_few_ulps_even_near_zero(machine, dtype):
    x = between(1e-30, 25, dtype)
    positive, negative = np.split(machine.map(tanh, np.concatenate([x, -x])), 2)
    assert ulps(positive, np.tanh, x).max() <= 5
    assert positive.max() == 1
    np.testing.assert_array_equal(negative, -positive)


@REALS
def test_tanh_at_its_edges(machine, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.finfo(dtype).max, -1e4], dtype)
    result = machine.map(tanh, np.concatenate([x, nans(dtype)]))
    assert result[: len(x)].tobytes() == np.array([0.0, -0.0, 1, -1, 1, -1], dtype).tobytes()
    assert np.isnan(result[len(x) :]).all()


@REALS
def test_log_is_within_a_few_ulps_of_any_normal_number(machine, dtype):
    info = np.finfo(dtype)
    near_one = 1 + np.arange(-100, 100, dtype=dtype) * info.eps
    wide = np.append(between(info.smallest_normal, info.max / 2, dtype), info.max)
    x = np.concatenate([wide, between(0.5, 2, dtype), near_one])
    result, undefined = np.split(machine.map(log, np.concatenate([x, nans(dtype)])), [len(x)])
    assert ulps(result, np.log, x).max() <= 4
    assert (result[x == 1] == 0).all()
    assert np.isnan(undefined).all()
