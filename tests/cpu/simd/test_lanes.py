import numpy as np
import pytest

from tilewise.cpu.simd import lanes as across
from tilewise.cpu.simd.control import loop
from tilewise.cpu.simd.values import maximum

REALS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def square(lanes, dtype):
    """Distinct whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(0).permutation(lanes**2).reshape(lanes, lanes).astype(dtype)


def load_rows(x, lanes):
    return [(x + i * lanes).load(lanes) for i in range(lanes)]


@REALS
def test_transpose_turns_a_square(machine, dtype):
    lanes = machine.lanes(dtype)

    def body(x):
        for i, row in enumerate(across.transpose(load_rows(x, lanes))):
            x[i * lanes] = row

    machine.run(body, x := square(lanes, dtype))
    np.testing.assert_array_equal(x, square(lanes, dtype).T)


@REALS
def test_sum_each_puts_each_vectors_sum_in_its_lane(machine, dtype):
    lanes = machine.lanes(dtype)
    counts = [2**i for i in range(lanes.bit_length())]

    def body(x, sums):
        for i, count in enumerate(counts):
            sums[i * lanes] = across.sum_each(load_rows(x, lanes)[:count])

    x, sums = square(lanes, dtype), np.zeros((len(counts), lanes), dtype)
    machine.run(body, x, sums)
    for count, row in zip(counts, sums, strict=True):
        assert row.tolist() == x.sum(1)[:count].tolist() + [0] * (lanes - count)


@REALS
def test_reduce_leaves_its_result_in_every_lane(machine, dtype):
    lanes = machine.lanes(dtype)
    x = square(lanes, dtype) + np.eye(lanes, dtype=dtype) * 1000  # each lane wins once
    result = machine.map(lambda x: across.reduce(x, maximum), x.ravel())
    np.testing.assert_array_equal(result, x.max(1).repeat(lanes))


def test_lanes_are_dropped_added_cut_and_joined(host):
    def body(x):
        numbers = x.load(4)
        x[0] = across.resize(across.resize(numbers, 3), 8)
        x[8] = across.join(across.section(numbers, 2, 2), across.lane_numbers(x.element, 2))

    host.run(body, x := np.arange(5, 17, dtype=np.int32))
    assert x.tolist() == [5, 6, 7, 0, 0, 0, 0, 0, 7, 8, 0, 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_bitmask_has_lane_zero_in_its_lowest_bit(machine, dtype):
    lanes = machine.lanes(dtype)
    flags = np.random.default_rng(0).random((50, lanes)) < 0.2
    flags = np.concatenate([flags, np.eye(lanes), np.zeros((1, lanes))]).astype(dtype)

    def body(x, out):
        for i in loop(0, len(flags)):
            mask = across.bitmask((x + i * lanes).load(lanes) != 0)
            for n, result in enumerate([mask, across.lowest_bit(mask), across.bit_length(mask)]):
                (out + (3 * i + n)).store(result)

    machine.run(body, flags, out := np.empty((len(flags), 3), np.uint64))
    for row, result in zip(flags, out.tolist(), strict=True):
        on = np.flatnonzero(row).tolist()
        assert result == [sum(1 << i for i in on), min(on, default=64), max(on, default=-1) + 1]
