"""Ctrl-C at every line: an operation counts wholly or not at all, and leaves nothing behind."""

import contextlib
import copy
import functools
import gc
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewise

TRACED = (str(Path(tilewise.cache.__file__).parent), contextlib.__file__, __file__)
ROWS = np.random.default_rng(0).standard_normal((3, 40, 1, 8), np.float32)


class Name:
    """Like a UUID, it runs Python code in every look-up, so updating a dict can be interrupted."""

    def __init__(self, letter):
        self.letter = letter

    def __hash__(self):
        return ord(self.letter)

    def __eq__(self, other):
        return self.letter == other.letter


def names(counts):
    return {Name(letter): count for letter, count in counts.items()}


def forward(cache, counts, first=0):
    with cache.step(counts) as step:
        rows = ROWS[:, first : first + sum(counts.values())]
        return step.attend(0, *rows), step.attend(1, *rows)


def prepare():
    """Its next step copies a shared page, keeps another, grows the pool and releases pages."""
    cache = tilewise.KVCache(
        layers=2,
        kv_heads=1,
        head_size=8,
        dtype="float32",
        window=[3, None],
        page_size=2,
        rollback=2,
    )
    cache.add(Name("a")), cache.add(Name("c"))
    forward(cache, names({"a": 7, "c": 2}))
    cache.fork(Name("a"), Name("b"))
    return cache


def step(cache):
    forward(cache, names({"a": 3, "b": 1, "c": 4}), first=10)


def tree_step(cache):
    with cache.step(names({"a": 4, "b": 1}), parents=names({"a": [-1, -1, 0, 1]})) as step:
        step.attend(0, *ROWS[:, 10:15]), step.attend(1, *ROWS[:, 10:15])
        step.accept(Name("a"), 3)


def failing_step(cache):
    with contextlib.suppress(ZeroDivisionError), cache.step(names({"a": 3, "c": 4})) as step:
        step.attend(0, *ROWS[:, 10:17])
        raise ZeroDivisionError


def free_after_a_failure(cache):
    with contextlib.suppress(ZeroDivisionError), cache.step(names({"a": 1})):
        raise ZeroDivisionError
    cache.free(Name("b"))


@functools.cache
def state():
    return prepare().export(Name("a"))


OPERATIONS = {
    "step": step,
    "tree": tree_step,
    "failing step": failing_step,
    "free after a failure": free_after_a_failure,
    "add": lambda cache: cache.add(Name("d")),
    "fork": lambda cache: cache.fork(Name("a"), Name("d"), 5),
    "truncate": lambda cache: cache.truncate(Name("c"), 0),
    "free": lambda cache: cache.free(Name("c")),
    "load": lambda cache: cache.load(Name("d"), state()),
    "reserve": lambda cache: cache.reserve(10_000),
}


def interrupt(operation, cache, line):
    """The KeyboardInterrupt raised at that line, whose traceback keeps every frame alive."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(TRACED) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        operation(cache)
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(previous)


def observe(cache):
    """All that a user can see of a cache, which this empties."""
    seen = [cache.bytes_used, {name.letter: cache.length(name) for name in cache.sequences}]
    cache.add(Name("z"))
    # The newcomer writes to every page that is thought to be free, before the others read theirs.
    counts = {Name("z"): 20} | dict.fromkeys(list(cache.sequences)[:-1], 1)
    seen += [out.tobytes() for out in forward(cache, counts, first=15)]
    for name in list(cache.sequences):
        seen.append(cache.bytes_used)
        cache.free(name)
    return [*seen, cache.bytes_used]


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_an_interrupt_at_any_line_leaves_the_state_before_or_after(operation):
    start = prepare()

    def fresh():
        cache = copy.copy(start)
        cache.fits({})  # so that it has counted its pages, as a cache in use has
        return cache

    finished = fresh()
    operation(finished)
    before, after, counted = observe(fresh()), observe(finished), []
    for line in itertools.count():
        cache = fresh()
        error = interrupt(operation, cache, line)
        if error is None:
            break
        seen = observe(cache)
        assert seen in (before, after), f"torn at line {line}"
        counted.append(seen == after)
    assert len(counted) > 5 and counted == sorted(counted) and after[-1] == 0


def test_a_step_whose_exit_was_cut_short_can_no_longer_write():
    cache = prepare()

    def stop_at_exit(frame, event, _):
        if frame.f_code.co_name == "__exit__":
            raise KeyboardInterrupt

    previous = sys.gettrace()
    with pytest.raises(KeyboardInterrupt), cache.step(names({"a": 3})) as step:
        sys.settrace(stop_at_exit)
    sys.settrace(previous)
    with pytest.raises(RuntimeError, match="has ended"):
        step.attend(0, *ROWS[:, :3])
    assert observe(cache) == observe(prepare())


def test_a_step_may_be_entered_without_a_with_statement():
    cache, block = prepare(), contextlib.ExitStack()
    step = block.enter_context(cache.step(names({"a": 3})))
    gc.collect(0)
    with pytest.raises(RuntimeError, match="not ended"):
        cache.free(Name("a"))
    step.attend(0, *ROWS[:, :3]), step.attend(1, *ROWS[:, :3])
    block.close()
    assert cache.length(Name("a")) == 10

    cache.step(names({"a": 3})).__enter__()  # and dropped, so it can never end
    cache.free(Name("a"))


def test_a_finaliser_may_free_a_sequence_at_any_line_of_a_step():
    start, counts = prepare(), names({"a": 3, "c": 1})
    control = copy.copy(start)
    control.free(Name("b"))
    forward(control, counts)
    expected = observe(control)
    for line in itertools.count():
        cache, lines = copy.copy(start), itertools.count()
        cache.fits({})

        def trace(frame, event, _, cache=cache, lines=lines, line=line):
            if event == "line" and next(lines) == line:
                cache.free(Name("b"))
            return trace if frame.f_code.co_filename.endswith("manager.py") else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            forward(cache, counts)
        finally:
            sys.settrace(previous)
        if Name("b") in cache.sequences:
            break
        assert observe(cache) == expected, f"freed at line {line}"
    assert line > 50
