"""Valid calls with one or two arguments spoiled: each gives the right answer or a clear error.

TILEWISE_FUZZ_CALLS sets the number of calls for each function. A failure names its seed, and
`fuzz(function, seed)` repeats it.
"""

import copy
import math
import os
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilewise
from tilewise.reference import dense

CALLS = int(os.environ.get("TILEWISE_FUZZ_CALLS", "1500"))
D = 16

JUNK = [
    *(None, True, False, "", "bshd", b"1", 1j, object(), {}, {1}, slice(2), ...),
    *(0, 1, 2, 7, -1, -9, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, 2**63, -(2**63), 10**30, 10**400),
    *(0.0, 0.5, 2.0, -0.5, math.inf, -math.inf, math.nan),
    *(np.int8(3), np.uint64(2**64 - 1), np.float16(0.25), np.True_, np.array(2), np.array("a")),
    *((), [], [[]], [1], [0, 2], [2, 1], (None, 1), (-1, 2), [0, 1, 2], [[1], [1, 2]], [0.5, 1]),
    *((1, 10**30), (0, [1, 2]), ([2**63 - 1], None), (None, "a"), range(2), np.ma.ones(2)),
]
DTYPES = ["?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c16", "O", "U3", "m8[s]"]

# Each of these makes a kernel of its own, so a call gets at most one.
FEATURES = ["mask", "bias", "softcap", "alibi_slopes", "dropout"]
SHARED = ["causal", "window", "scale", "sinks", "lse_base", "check_finite", "backend"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def lists(rng, rows, keys):
    """`key_indices` and `key_block`, for some of the calls."""
    if rng.random() < 0.8:
        return {}
    block = pick(rng, [1, 2, 5])
    return {"key_indices": rng.integers(-1, -(-keys // block), (*rows, 4)), "key_block": block}


def attention_call(rng):
    batch, kv_heads, group, queries, keys = rng.integers(1, [3, 3, 3, 20, 20]).tolist()
    k, v = rng.standard_normal((2, batch, kv_heads, keys, D))
    q = rng.standard_normal((batch, kv_heads * group, queries, D))
    good = {"q": q, "k": k, "v": v, "sinks": rng.standard_normal(q.shape[:2]), "seed": 1}
    good |= {"q_offset": 3, "k_offset": 1, "k_range": (0, rng.integers(keys + 1, size=batch))}
    features = {"mask": rng.random((queries, keys)) < 0.7, "bias": rng.random((batch, 1, 1, keys))}
    return good | lists(rng, (batch, kv_heads, queries), keys), features, ["q_range", "layout"]


def varlen_call(rng):
    q_offsets, k_offsets = np.pad(rng.integers(12, size=(2, 3)).cumsum(1), [(0, 0), (1, 0)])
    k, v = rng.standard_normal((2, k_offsets[-1] + 1, 2, D))
    good = {"q": rng.standard_normal((q_offsets[-1] + 1, 2, D)), "k": k, "v": v}
    good |= {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets, "sinks": rng.random((3, 2))}
    return good | {"q_offset": rng.integers(5, size=3), "k_offset": 1}, {}, []


def cached_call(rng):
    queries, paged = int(rng.integers(1, 4)), rng.random() < 0.6
    k_cache, v_cache = rng.standard_normal((2, 6, 2, 4, D) if paged else (2, 2, 2, 12, D))
    k_new, v_new = rng.standard_normal((2, 2, 2, queries, D))
    good = {"q": rng.standard_normal((2, 4, queries, D)), "k_cache": k_cache, "v_cache": v_cache}
    good |= {"cache_lens": rng.integers(13 - queries, size=2), "k_new": k_new, "v_new": v_new}
    good |= lists(rng, (2, 2, queries), 12)
    return good | {"block_table": rng.permutation(6).reshape(2, 3) if paged else None}, {}, []


def integers(x, shape):
    x = np.asarray(x)
    assert x.dtype.kind in "iu" or x.size == 0, "a number that is no integer was taken as an index"
    return np.broadcast_to(x.astype(int), shape)


def varlen_oracle(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    bounds = cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    q_bounds, k_bounds = (integers(x, len(cu_seqlens_q)) for x in bounds)
    for offsets, x in (q_bounds, q), (k_bounds, k):
        assert (np.diff([0, *offsets, len(x)]) >= 0).all()
    q, k, v = (np.asarray(x, float) for x in (q, k, v))
    count, heads = len(q_bounds) - 1, q.shape[1] if q.ndim == 3 else 1
    shapes = dict.fromkeys(["q_offset", "k_offset"], count)
    shapes |= dict.fromkeys(["sinks", "alibi_slopes"], (count, heads))
    each = {
        n: np.broadcast_to(x, shapes[n])
        for n, x in options.items()
        if n in shapes and x is not None
    }
    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    for i in range(count):
        rows, keys = slice(*q_bounds[i : i + 2]), slice(*k_bounds[i : i + 2])
        own = options | {name: x[i] for name, x in each.items()}
        part, _ = dense(q[rows], k[keys], v[keys], layout="bshd", **own)
        out[rows] = part.reshape(out[rows].shape)
    return (out,)


def cached_oracle(q, k_cache, v_cache, cache_lens, k_new, v_new, block_table, **options):
    """Also appends to the caches, which are the caller's copies."""
    leading = [np.shape(x)[:-3] for x in ([q, k_cache, v_cache] if block_table is None else [q])]
    batch, slots = np.broadcast_shapes(*leading), np.shape(k_cache)[-2]
    stored = integers(cache_lens, batch)
    lens = stored + (0 if k_new is None else np.shape(k_new)[-2])
    table = None if block_table is None else integers(block_table, np.shape(block_table))
    assert (stored >= 0).all()
    assert (lens <= slots * (1 if table is None else table.shape[1])).all()

    gathered = []
    for cache, new in (np.asarray(k_cache), k_new), (np.asarray(v_cache), v_new):
        for b in np.ndindex(batch):
            for i, t in enumerate(range(stored[b], lens[b])):
                first = b[len(b) + 3 - cache.ndim :] if table is None else table[b][t // slots]
                assert table is None or first >= 0
                cache[first][..., t % slots, :] = np.asarray(new)[b][..., i, :]
        if table is not None:  # a page that does not exist reads as a wrong answer
            cache = np.concatenate([cache.astype(float), np.full((1, *cache.shape[1:]), 1e6)])
            cache = cache[np.where((table >= 0) & (table < len(cache)), table, -1)]
            cache = np.concatenate(list(cache.swapaxes(0, 1)), axis=2)
        gathered.append(cache)
    options = {"causal": True, "k_range": (0, lens), "q_offset": lens - np.shape(q)[-2]} | options
    return dense(q, *gathered, **options)


FUNCTIONS = {
    tilewise.attention: (attention_call, dense),
    tilewise.varlen_attention: (varlen_call, varlen_oracle),
    tilewise.cached_attention: (cached_call, cached_oracle),
}


def spoil(rng, x, keep_columns):
    """Junk, or the array with another shape, dtype, byte order, address, strides or entry."""
    if isinstance(x, tuple) and len(x) == 2 and rng.random() < 0.7:
        return x[0], spoil(rng, x[1], keep_columns)
    if type(x) is not np.ndarray or x.dtype.kind not in "bif" or not x.size or not x.ndim:
        return pick(rng, JUNK)
    axis = int(rng.integers(max(x.ndim - keep_columns, 1)))
    match rng.integers(13):
        case 0:
            return pick(rng, JUNK)
        case 1:
            length = pick(rng, [0, 1, x.shape[axis] - 1, x.shape[axis] + 1])
            return x.take(range(length), axis, mode="wrap")
        case 2:
            return pick(rng, [x[None], np.expand_dims(x, axis), x.take(0, axis), x.ravel()])
        case 3:
            return x.swapaxes(0, axis)
        case 4:
            with np.errstate(all="ignore"):
                dtype = pick(rng, DTYPES)
                return x.astype(int).astype(dtype) if dtype[0] == "m" else x.astype(dtype)
        case 5:
            return x.astype(x.dtype.newbyteorder())
        case 6:  # a field of a packed record: neither its address nor its strides are aligned
            records = np.zeros(x.shape, [("pad", "u1"), ("x", x.dtype)])
            records["x"] = x
            return records["x"]
        case 7:
            return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)
        case 8:
            return pick(rng, [np.flip(x, axis), np.asfortranarray(x), x.repeat(2, -1)[..., ::2]])
        case 9:
            return np.broadcast_to(pick(rng, [x, x.take([0], axis)]), x.shape)
        case 10:
            return x.tolist()
    x = x.copy()
    if x.dtype == np.int64:
        x.flat[rng.integers(x.size)] = pick(rng, [-1, 0, 5, 6, 12, 99, 2**32, 2**63 - 1, -(2**63)])
    return x


def as_tensor(x):
    """The same memory as a torch tensor, where torch can describe it."""
    if type(x) is np.ndarray and x.flags.writeable:
        try:
            return torch.from_numpy(x)
        except (TypeError, ValueError):
            pass
    return x


def fuzz(function, seed):
    """Whether the call was answered."""
    rng, (draw, oracle) = np.random.default_rng(seed), FUNCTIONS[function]
    arguments, features, others = draw(rng)
    arguments |= pick(rng, [{}, {"causal": True}, {"window": (3, 1)}])
    arrays = [name for name, x in arguments.items() if isinstance(x, np.ndarray)]
    spoiled = [
        pick(rng, [*arguments, *arrays, *SHARED, *others]) for _ in range(rng.integers(1, 3))
    ]
    if features and rng.random() < 0.2 and "key_indices" not in arguments:
        spoiled = [pick(rng, FEATURES)]
    for name in spoiled:
        x = arguments.get(name, features.get(name))
        arguments[name] = spoil(rng, x, keep_columns=name.startswith("v"))

    expected = copy.deepcopy(arguments)
    given = arguments
    if rng.random() < 0.25:
        given = {name: as_tensor(x) for name, x in arguments.items()}
    try:
        try:
            results = function(**given, return_lse=True)
        except (ValueError, TypeError) as error:
            results = None
            names = {*arguments, *spoiled}
            assert names & set(re.findall(r"\w+", str(error))), "the error names no argument"
        else:
            for result, exact in zip(results, oracle(**expected), strict=False):
                assert result.shape == exact.shape
                defined = ~np.isnan(exact)  # an infinite sink or slope leaves no right answer
                assert_allclose(np.asarray(result)[defined], exact[defined], rtol=1e-9, atol=1e-9)
        for name in arrays:  # nothing was written but an append that succeeded
            if type(expected[name]) is np.ndarray:
                assert_array_equal(arguments[name], expected[name])
    except Exception as error:
        error.add_note(f"seed {seed}: " + ", ".join(f"{n}={brief(given[n])}" for n in spoiled))
        raise
    return results is not None


def brief(x):
    return f"{x.dtype}{list(x.shape)}" if getattr(x, "ndim", 0) > 1 else repr(x)[:80]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_spoiled_call_gives_the_right_answer_or_a_clear_error(function):
    answered = sum(fuzz(function, seed) for seed in range(CALLS))
    assert 0.2 < answered / CALLS < 0.8


def test_a_rule_with_a_spoiled_array_or_number_gives_the_right_answer_or_a_clear_error():
    """Each dtype makes a kernel of its own, so there are fewer calls."""
    answered, calls = 0, CALLS // 25
    for seed in range(calls):
        rng = np.random.default_rng(seed)
        q, k = (rng.standard_normal((2, n, D)) for n in (pick(rng, [1, 19]), 21))
        table = spoil(rng, rng.integers(12, size=(2, 40)), keep_columns=False)
        shift = pick(rng, [0, 0, 0, 5, -45, 2**31, 2**40, -(2**63)])

        def rule(score, b, h, q_idx, kv_idx, table=table, shift=shift):
            return score + np.minimum(tilewise.lookup(table, h, q_idx - kv_idx + shift), 9)

        try:
            out = tilewise.attention(q, k, k, causal=True, score_mod=rule)
        except IndexError:
            with pytest.raises(IndexError):
                dense(q, k, k, causal=True, score_mod=rule)
        except (TypeError, ValueError) as error:
            assert re.search("score_mod|test_fuzz.py", str(error)), f"seed {seed}: {error}"
        else:
            expected, _ = dense(q, k, k, causal=True, score_mod=rule)
            assert_allclose(out, expected, atol=1e-9, err_msg=f"seed {seed}")
            answered += 1
    assert 0.2 < answered / calls < 0.8
