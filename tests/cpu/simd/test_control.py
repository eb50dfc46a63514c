import itertools

import llvmlite.binding as llvm
import numpy as np

from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.jit import assembly
from tilewise.cpu.simd.memory import zeros
from tilewise.cpu.simd.targets import TARGETS
from tilewise.cpu.simd.values import F32, constant, where


def test_a_loop_visits_what_range_does(host):
    def body(bounds, seen):
        count = Variable(0)
        for i in loop(bounds[0], bounds[1], bounds[2]):
            seen[count.value] = i
            count.value += 1

    visit = host.compile(body, np.int64, np.int64)
    for bounds in [*itertools.product([-3, 0, 5], [-4, 0, 5, 6], [1, 4]), (2**40, 2**40 + 2, 1)]:
        seen = np.full(12, 99)
        visit(np.array(bounds), seen)
        assert seen[seen != 99].tolist() == list(range(*bounds))


def test_a_body_is_traced_once_or_if_known_to_be_empty_never(host):
    traced = []
    host.run(lambda: traced.extend(stop for stop in (0, 1000) for _ in loop(0, stop)))
    assert traced == [1000]


def test_a_variable_starts_afresh_in_each_trip_of_an_outer_loop(host):
    def body(sums):
        for i in loop(0, 6):
            total = Variable(0)
            for j in loop(0, i):
                total.value += j
            sums[i] = total.value

    host.run(body, sums := np.empty(6, np.int64))
    assert sums.tolist() == [0, 0, 1, 3, 6, 10]


def test_when_takes_traced_and_python_conditions(host):
    def body(x):
        for i, condition in enumerate([x[0] == 0, x[0] == 1, True, False]):
            with when(condition):
                x[i] = 7

    host.run(body, x := np.zeros(4, np.int64))
    assert x.tolist() == [7, 0, 7, 0]


def test_repeat_while_tests_before_each_trip(host):
    def collatz(x):
        for i in loop(0, 3):
            n, steps = Variable(x[i]), Variable(0)
            with repeat_while(lambda n=n: n.value != 1):
                n.value = where(n.value % 2 == 0, n.value // 2, 3 * n.value + 1)
                steps.value += 1
            x[i] = steps.value

    host.run(collatz, x := np.array([1, 6, 27]))
    assert x.tolist() == [0, 8, 111]


def test_nested_subroutines_see_outer_values_and_change_outer_variables(machine):
    lanes = machine.lanes(np.float32)

    def body(x, out):
        rows = [(x + i * lanes).load(lanes) for i in range(40)]  # more than there are registers
        total = Variable(constant(F32.times(lanes), 0.0))
        for i in loop(1, 4):
            with subroutine():
                weight = i.to(F32)
                with subroutine():
                    total.value += sum(rows) * weight
        out.store(total.value + rows[0])

    x = np.arange(40 * lanes, dtype=np.float32).reshape(40, lanes)
    machine.run(body, x, out := np.empty(lanes, np.float32))
    np.testing.assert_array_equal(out, 6 * x.sum(0) + x[0])


def test_a_subroutine_keeps_its_tracers_name_in_the_assembly():
    def count_up(x):
        with subroutine():
            x[0] += 1

    assert "\ncount_up." in assembly(count_up, TARGETS["portable"], "x86_64-unknown-linux-gnu")


def test_kernels_share_a_subroutine_only_if_its_code_is_the_same(host, monkeypatch):
    def subtract(x, first, second, factor):
        values = [x[i] for i in range(first + 2)]  # which shift the numbers of the registers
        a, b = values[first], values[first + 1]
        with subroutine():
            x[0] = (a + b) * factor - (b if second else a)

    texts, parse = [], llvm.parse_assembly
    monkeypatch.setattr(llvm, "parse_assembly", lambda *x: texts.append(x[0]) or parse(*x))
    found = []
    for options in (0, False, 10), (2, False, 10), (0, True, 10), (0, False, 100):
        host.run(lambda x, options=options: subtract(x, *options), x := np.array([1, 2, 3, 4]))
        found.append(x[0])
    assert found == [29, 67, 28, 299]
    assert [text.count("define ") for text in texts] == [2, 1, 2, 2]


def test_a_shared_subroutine_has_the_same_zeros_as_each_kernel(host):
    def body(addresses):
        with subroutine():
            addresses[0] = zeros(8).address
        addresses[1] = zeros(8).address

    for _ in range(2):
        host.run(body, addresses := np.zeros(2, np.int64))
        assert addresses[0] == addresses[1] != 0
