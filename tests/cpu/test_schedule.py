"""The work items of a call, and how well they would occupy a machine of many cores."""

import heapq
import itertools

import numpy as np
import pytest

import tilewise
from tests.cpu.dry import dry_run
from tilewise.cpu.kernels.records import Item
from tilewise.cpu.prologue.items import SLICE_COST
from tilewise.cpu.simd import targets

THREADS = 64


@pytest.fixture(params=["avx512", "avx2", "neon"], autouse=True)
def target(request, monkeypatch):
    """Each width of vector, whatever this machine has."""
    monkeypatch.setenv("TILEWISE_TARGET", request.param)
    assert targets.current_target().name == request.param


def one_sequence(queries, keys, group=1, kv_heads=1, size=128, threads=THREADS, **options):
    shapes = (group * kv_heads, queries), (kv_heads, keys)
    q, k = (np.empty((1, *shape, size), np.float32) for shape in shapes)
    return dry_run(tilewise.attention, q, k, k, threads=threads, **options)


def items(planned):
    return [Item(*row) for row in np.transpose(planned.items).tolist()]


def random_batch(seed, gradients=()):
    """(launches, which pairs are visible), the latter as (sequence, query * group, key)."""
    rng = np.random.default_rng(seed)
    batch, group = rng.integers(1, 4, 2)
    queries, keys = rng.choice([1, 3, 70, 600]), rng.choice([1, 90, 1025, 3500])
    left, right = (int(rng.choice([0, 40, 1500, 10**6])) for _ in range(2))
    q_range, k_range = (
        (rng.integers(0, n // 3 + 1, batch), rng.integers(n // 2, n + 1, batch))
        for n in (queries, keys)
    )
    offset = int(rng.integers(-20, keys))
    q, k = np.empty((batch, group, queries, 8)), np.empty((batch, 1, keys, 8))
    options = {"window": (left, right), "q_range": q_range, "k_range": k_range, "q_offset": offset}
    threads = int(rng.choice([1, 2, THREADS]))
    launches = dry_run(tilewise.attention, q, k, k, threads=threads, gradients=gradients, **options)

    i, j = np.arange(queries).repeat(group)[:, None], np.arange(keys)
    visible = (j >= i + offset - left) & (j <= i + offset + right)
    for index, (start, stop) in (i, q_range), (j, k_range):
        visible = visible & (index >= start[:, None, None]) & (index < stop[:, None, None])
    return launches, visible


@pytest.mark.parametrize("gradients", ["", "qkv"])
def test_items_cover_each_row_and_each_visible_pair_once(gradients):
    for seed in range(40):
        launches, visible = random_batch(seed, gradients)
        pairs, rows = np.zeros(visible.shape, np.int8), np.zeros(visible.shape[:2], int)
        for planned in [launches["backward"]] if gradients else launches.values():
            assert planned.stops[-1] == len(planned.order)
            for item in items(planned):
                panel = item.sequence, slice(item.row_start, item.row_stop)
                assert 0 < item.row_stop - item.row_start <= planned.structure.panel
                assert item.row_stop <= rows.shape[1] and item.key_stop <= pairs.shape[2]
                pairs[panel][:, item.key_start : item.key_stop] += 1
                rows[panel] += item.part == 0
        assert (rows == 1).all(), seed
        assert pairs.max() <= 1 and pairs[visible].all(), seed
        assert (pairs.any(1) == visible.any(1)).all(), seed  # no unseen key is read


def test_the_parts_of_a_panel_follow_each_other_and_share_no_partial_results():
    planned = one_sequence(200, 20_000, causal=True)["forward"]
    panels, strips = {}, []
    for place, item in zip(planned.order, items(planned), strict=True):
        panels.setdefault((place - item.part, item.row_start, item.parts), []).append(item.part)
        count = -(-(item.row_stop - item.row_start) // planned.structure.lanes)
        strips += [item.partial + item.part * count + i for i in range(count)]
    assert len({first for first, _, _ in panels}) == len(panels) > 1
    assert all(sorted(found) == list(range(parts)) for (_, _, parts), found in panels.items())
    assert sorted(strips) == list(range(len(strips)))


def test_a_backward_item_waits_only_for_one_that_was_handed_out_before():
    waits = 0
    for seed in range(40):
        launches, visible = random_batch(seed, "qkv")
        table = items(launches["backward"])
        for number, item in enumerate(table):
            if item.previous_start < visible.shape[2]:
                previous = table[item.previous]
                assert item.previous < number
                assert (previous.sequence, previous.row_start) == (item.sequence, item.row_stop)
                assert item.previous_start == previous.key_start
                assert item.key_stop == previous.next_stop
                waits += 1
    assert waits > 20


@pytest.mark.parametrize("shape", [(3, 4, 300, 90), (4, 300, 90), (300, 90), (3, 1, 1, 90), (90,)])
@pytest.mark.parametrize("q_start", [0, [0, 5, 0]], ids=["aligned", "ragged"])
def test_tasks_that_share_entries_of_a_bias_wait_for_each_other(shape, q_start):
    q, k = np.empty((3, 4, 300, 8)), np.empty((3, 2, 90, 8))
    options = {"bias": np.empty(shape), "q_range": (q_start, None), "gradients": ["bias"]}
    planned = dry_run(tilewise.attention, q, k, k, threads=THREADS, **options)["backward"]
    row_starts = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), (3, 4, 300, 90))[..., 0]
    latest, waits = {}, {}  # the last task to add to each row of each copy; whom each one awaits
    for place, item in zip(planned.order, items(planned), strict=True):
        for head in range(2 if item.key_start < item.key_stop else 0):
            task, rows = 2 * place + head, np.arange(item.row_start, item.row_stop)
            copy, after = (column[task] for column in planned.bias_order)
            waits[task] = set() if after < 0 else {after} | waits[after]
            for row in set(row_starts[item.sequence, 2 * head + rows % 2, rows // 2]):
                assert latest.get((copy, row), task) in {task} | waits[task]
                latest[copy, row] = task
    assert sum(not earlier for earlier in waits.values()) >= 6  # the chains


@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_work_follows_the_window(kernel):
    def cost(length, window):
        planned = one_sequence(length, length, causal=True, window=window, gradients="qkv")[kernel]
        item = planned.items
        covered = ((item.row_stop - item.row_start) * (item.key_stop - item.key_start)).sum()
        assert covered <= length * (window + planned.structure.panel)
        return planned.items.cost.sum()

    assert cost(80_000, 1024) == pytest.approx(10 * cost(8_000, 1024), rel=0.15)
    assert cost(80_000, 4096) == pytest.approx(4 * cost(80_000, 1024), rel=0.2)


def test_decoding_under_a_window_reads_only_the_window():
    item = one_sequence(1, 100_000, group=4, causal=True, window=3000)["decode"].items
    assert (item.key_start.min(), (item.key_stop - item.key_start).sum()) == (97_000, 3000)


def busy_share(planned, finish):
    """Hand each task to the first free thread. `finish(task, start)` is the time of its end."""
    now = 0.0
    for start, stop in itertools.pairwise([0, *planned.stops]):
        free = [now] * planned.threads
        for task in range(start, stop):
            heapq.heapreplace(free, finish(task, free[0]))
        now = max(free)
    return planned.heads * planned.items.cost.sum() / (THREADS * now)


def independent(planned):
    return lambda task, start: start + planned.items.cost[task // planned.heads]


def in_turn(planned):
    """An item adds each chunk to dk and dv once the item before it has done so."""
    table, size, passed = items(planned), planned.structure.backward_chunk, {}
    commit = 0.05  # the share of a chunk's time that the addition takes, generously

    def finish(task, start):
        rank, head = divmod(task, planned.heads)
        item = table[rank]
        chunks = np.arange(item.key_start // size, -(-item.key_stop // size))
        step = item.cost / len(chunks)
        done = start + step * np.arange(1, len(chunks) + 1)
        waiting = chunks >= item.previous_start // size
        if waiting.any():
            first, times = passed[item.previous, head]
            delay = np.zeros(len(chunks))
            delay[waiting] = times[chunks[waiting] - first] + commit * step - done[waiting]
            done += np.maximum.accumulate(np.maximum(delay, 0))
        passed[rank, head] = chunks[0], done
        return done[-1]

    return finish


LONG = pytest.mark.parametrize(
    ("length", "options"),
    [
        (16_384, {}),
        (16_384, {"causal": True}),
        (20_000, {}),
        (20_000, {"causal": True, "group": 4}),
        (50_000, {"causal": True, "window": 4096}),
        (100_000, {"causal": True}),
    ],
    ids=str,
)


@LONG
def test_one_long_sequence_keeps_64_threads_busy_forward(length, options):
    planned = one_sequence(length, length, **options)["forward"]
    assert busy_share(planned, independent(planned)) > 0.8


@LONG
def test_one_long_sequence_keeps_64_threads_busy_backward(length, options):
    planned = one_sequence(length, length, gradients="qkv", **options)["backward"]
    assert busy_share(planned, in_turn(planned)) > 0.8


@pytest.mark.parametrize("kv_heads", [8, 2, 1])
@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=str)
def test_8_heads_keep_64_threads_busy_from_4k_tokens(kv_heads, options):
    """Just past a round number, panels of a round size would leave a last round of a few tasks."""
    for length in 4096, 4112, 4200, 6200, 9000:
        shape = length, length, 8 // kv_heads, kv_heads
        launches = one_sequence(*shape, gradients="qkv", **options)
        for kernel, finish in ("forward", independent), ("backward", in_turn):
            assert busy_share(launches[kernel], finish(launches[kernel])) > 0.8, (kernel, length)


@pytest.mark.parametrize(("queries", "keys"), [(1, 131_072), (1, 500_000), (16, 500_000)])
def test_one_long_cache_keeps_64_threads_busy(queries, keys):
    (planned,) = one_sequence(queries, keys, group=4, causal=True).values()
    assert busy_share(planned, independent(planned)) > 0.8


def test_few_queries_over_many_keys_keep_64_threads_busy_backward():
    planned = one_sequence(64, 65_536, gradients="qkv")["backward"]
    assert busy_share(planned, in_turn(planned)) > 0.8


def test_a_chunk_of_a_long_prompt_keeps_64_threads_busy():
    planned = one_sequence(128, 131_072, group=4, causal=True)["forward"]
    assert busy_share(planned, independent(planned)) > 0.8


@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_a_long_call_returns_to_python_often(kernel):
    planned = one_sequence(30_000, 30_000, threads=2, causal=True, gradients="qkv")[kernel]
    slices = np.add.reduceat(planned.items.cost, [0, *planned.stops[:-1]])
    assert slices.max() <= 3 * SLICE_COST * planned.threads


def test_one_latent_decoding_step_has_work_for_two_threads():
    (launch,) = one_sequence(1, 2048, group=128, size=576, threads=2).values()
    assert len(items(launch)) >= 2
