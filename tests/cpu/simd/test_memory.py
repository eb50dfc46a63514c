from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tilewise.cpu.simd.control import loop
from tilewise.cpu.simd.memory import Pointer, gather, scatter, zeros
from tilewise.cpu.simd.values import I64, U8, constant
from tilewise.cpu.threads import yield_function

WIDTHS = pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float32, np.float64])


@WIDTHS
@pytest.mark.parametrize("traced", [False, True])
def test_a_count_limits_the_lanes_that_are_loaded_and_stored(machine, dtype, traced):
    lanes = machine.lanes(np.promote_types(dtype, np.float32))

    def body(x, loaded, stored):
        for count in loop(1, lanes + 1) if traced else range(1, lanes + 1):
            loaded[(count - 1) * lanes] = x.load(lanes, count)
            (stored + (count - 1) * lanes).store(x.load(lanes), count)

    x = np.zeros(lanes * np.dtype(dtype).itemsize + 1, np.uint8)[1:].view(dtype)  # misaligned
    x[:] = np.arange(1, lanes + 1)
    loaded, stored = np.full((2, lanes, lanes), 99, dtype)
    machine.run(body, x, loaded, stored)
    np.testing.assert_array_equal(loaded, np.where(np.tri(lanes), x, 0))
    np.testing.assert_array_equal(stored, np.where(np.tri(lanes), x, 99))


@WIDTHS
def test_gather_and_scatter_ignore_the_addresses_past_the_count(machine, dtype):
    lanes = machine.lanes(np.promote_types(dtype, np.float32))

    def body(count, addresses, out):
        places = addresses.load(lanes)
        out[0] = x = gather(places, out.element, count[0])
        scatter(places, x + 50, count[0])

    move = machine.compile(body, np.int64, np.int64, dtype)
    for count in range(lanes + 1):
        x, out = np.arange(1, 3 * lanes + 1).astype(dtype), np.empty(lanes, dtype)
        chosen, used, expected = 3 * np.arange(lanes)[::-1], np.arange(lanes) < count, x.copy()
        move(np.array([count]), np.where(used, x.ctypes.data + chosen * x.itemsize, 0), out)
        np.testing.assert_array_equal(out, np.where(used, expected[chosen], 0))
        expected[chosen[used]] += 50
        np.testing.assert_array_equal(x, expected)


def test_zeros_are_readable_and_any_address_can_be_prefetched(machine):
    def body(address, out):
        Pointer.at(address[0], U8).prefetch(1)
        out[0] = (zeros(256) + (address[0] + 192)).load(64)

    machine.run(body, np.zeros(1, np.int64), out := np.ones(64, np.uint8))
    assert not out.any()


def test_threads_draw_distinct_numbers_and_take_turns_by_them(host):
    def body(counter, turn, order):
        number = counter.increment()
        turn.await_at_least(number, constant(I64, yield_function()))
        order[number] = order[number - 1] + 1
        turn.publish(number + 1)

    take_turn = host.compile(body, *[np.int64] * 3)
    counter, turn, order = np.ones(1, np.int64), np.ones(1, np.int64), np.zeros(41, np.int64)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: take_turn(counter, turn, order), range(40)))
    assert order.tolist() == list(range(41))
