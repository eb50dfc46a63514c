"""One plan serves every call of a structure, and each of those calls is still checked."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tilewise
from tilewise.arrays import plans
from tilewise.arrays.numpy import NUMPY
from tilewise.problem.call import Call, check_options
from tilewise.reference import dense


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def put(request):
    return request.param


def test_new_lengths_strides_scales_and_indices_build_no_plan(put, monkeypatch):
    rng = np.random.default_rng(0)

    def call():
        batch, kv_heads, group, queries, keys = rng.integers(3, [6, 5, 5, 40, 90]).tolist()
        q = rng.standard_normal((batch, kv_heads * group, queries, 16))
        k, v = rng.standard_normal((2, batch, kv_heads, keys + queries, 16))[..., :keys, :]
        options = {"scale": rng.uniform(-1, 1), "window": (int(rng.integers(50)), 3)}
        options |= {"k_range": (0, rng.integers(keys, size=batch)), "q_offset": queries}
        out = tilewise.attention(put(q), put(k), put(v), **options)
        assert_allclose(out, dense(q, k, v, **options)[0], atol=1e-12)

    call()
    monkeypatch.delattr(plans, "trace_signature")
    monkeypatch.delattr("tilewise.cpu.backend.Launcher")
    for _ in range(20):
        call()


def test_new_lengths_add_no_launcher_for_the_lse_a_mask_or_gradients(monkeypatch):
    def step(length):
        x = torch.ones(1, 2, length, 8, dtype=torch.float64, requires_grad=True)
        mask = torch.ones(length, length, dtype=torch.bool)
        out, lse = tilewise.attention(x, x, x, mask=mask, return_lse=True)
        (out.sum() + lse.sum()).backward()

    step(40)
    monkeypatch.delattr("tilewise.cpu.backend.Launcher")
    for length in (41, 70, 200):
        step(length)


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_no_query_heads_give_an_empty_result(kv_heads):
    k = np.ones((1, kv_heads, 5, 8))
    assert tilewise.attention(k[:, :0], k, k).shape == (1, 0, 5, 8)


@pytest.mark.parametrize("backend", ["cpu", "composite"])
def test_an_append_with_no_heads_gives_an_empty_result(backend):
    x, cache = np.ones((2, 0, 1, 8)), np.ones((2, 0, 5, 8))
    out = tilewise.cached_attention(x, cache, cache.copy(), 2, k_new=x, v_new=x, backend=backend)
    assert out.shape == x.shape


SHAPES = {
    "dense": {"q": "bHqd", "k": "bhkd", "v": "bhkv", "mask": "bHqk", "sinks": "H", "k_stop": "b"},
    "packed": {"q": "qHd", "k": "khd", "v": "khv", "cu_seqlens_q": "n", "cu_seqlens_k": "n"}
    | {"alibi_slopes": "bH", "q_offset": "b"},
    "cached": {"q": "bHqd", "k": "phkd", "v": "phkv", "k_new": "bhqd", "v_new": "bhqv"}
    | {"cache_lens": "b", "block_table": "bt", "bias": "bHqc"},
}


def unread(element, shape):
    """An array of any size that takes no memory, and so must not be read."""
    return np.lib.stride_tricks.as_strided(element, shape, [8] * len(shape))


@pytest.mark.parametrize("kind", SHAPES)
def test_a_plan_accepts_exactly_the_shapes_that_the_checks_do(kind, monkeypatch):
    """Each call has the structure of an earlier one, and most have one size that is wrong."""
    monkeypatch.setattr(plans, "_plans", {})
    options = check_options(kind, "bhsd", False, None, None, None, 0.0, False, None, False)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(600):
        sizes = dict(zip("bhqkpt", rng.integers(3, 6, 6).tolist(), strict=True)) | {"d": 8, "v": 4}
        sizes |= {"H": 2 * sizes["h"], "n": sizes["b"] + 1, "c": sizes["k"] * sizes["t"]}
        shapes = {name: [sizes[axis] for axis in axes] for name, axes in SHAPES[kind].items()}
        if rng.random() < 0.7:
            shape = shapes[rng.choice(list(shapes))]
            shape[rng.integers(len(shape))] = int(rng.choice([0, 1, 2, 3, 7, 2**30 + 1]))
        indices = {x: shapes.pop(x) for x in list(shapes) if x in tilewise.problem.call.INDICES}
        inputs = {x: unread(x == "mask" or 0.0, shape) for x, shape in shapes.items()}
        call = Call(options, inputs, {x: np.broadcast_to(0, shape) for x, shape in indices.items()})
        try:
            expected = plans.describe(NUMPY, call).out_shape
        except ValueError:
            refused += 1
            with pytest.raises(ValueError, match=r"must|at most"):
                plans.find_plan(NUMPY, call)
        else:
            plan, _, record = plans.find_plan(NUMPY, call)
            assert plan.signature.out_shape(record) == expected
    assert 200 < refused < 450


def test_lengths_that_were_changed_in_place_are_read_again(put):
    q, k, v = map(put, np.random.default_rng(0).standard_normal((3, 1, 2, 20, 16)))
    lens = put(np.zeros(1, np.int64))
    for length in (20, 7):
        lens[0] = length
        expected = tilewise.cached_attention(q, k, v, length)
        assert (tilewise.cached_attention(q, k, v, lens) == expected).all()
    lens[0] = 21
    with pytest.raises(ValueError, match="cache_lens"):
        tilewise.cached_attention(q, k, v, lens)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_indices_of_any_integer_type_and_stride_give_the_same_bits(put, dtype):
    rng = np.random.default_rng(0)
    q, (k, v) = put(rng.standard_normal((2, 2, 1, 8))), put(rng.standard_normal((2, 250, 2, 4, 8)))
    most = min(np.iinfo(dtype).max, 200)  # unsigned, this would be negative as an int8
    lens, table = np.array([most, 9]), rng.permutation(most + 1)[::-1][:100].reshape(2, 50)
    expected = tilewise.cached_attention(q, k, v, lens.tolist(), block_table=table.tolist())
    lens, table = (put(np.repeat(x.astype(dtype), 2, -1))[..., ::2] for x in (lens, table))
    assert (tilewise.cached_attention(q, k, v, lens, block_table=table) == expected).all()


def test_memory_stays_flat_over_a_wide_page_table():
    q, cache = np.ones((64, 1, 1, 8), np.float32), np.ones((128, 1, 64, 8), np.float32)
    table = np.full((64, 8192), -1)
    table[:, :2] = np.arange(128).reshape(64, 2)
    tilewise.cached_attention(q, cache, cache, np.full(64, 3), block_table=table)
    tracemalloc.start()
    for length in range(4, 128):
        tilewise.cached_attention(q, cache, cache, np.full(64, length), block_table=table)
    gc.collect()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes // 20


def test_a_repeated_call_gives_way_to_gradients_and_autocast():
    x = torch.ones(1, 2, 20, 16)
    tilewise.attention(x, x, x)
    with torch.autocast("cpu"):
        assert tilewise.attention(x, x, x).dtype == torch.bfloat16
    assert tilewise.attention(x, x, x.clone().requires_grad_()).grad_fn is not None


def test_reading_a_call_leaks_no_reference(put):
    x, lens = put(np.ones((1, 1, 4, 8))), put(np.array([3]))

    def counts():
        for _ in range(300):
            tilewise.cached_attention(x, x, x, lens)
            tilewise.cached_attention(x, x, x, [3])  # which the reader declines at first
        gc.collect()
        return np.array([*map(sys.getrefcount, (x, lens, None)), sys.getallocatedblocks()])

    counts()
    assert (abs(counts() - counts()) < 100).all()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e5m2, torch.bits8], ids=str)
def test_an_unusual_dtype_is_named(dtype):
    x = torch.empty(4, 8, dtype=dtype)
    with pytest.raises(TypeError, match="q must hold"):
        tilewise.attention(x, x, x)
