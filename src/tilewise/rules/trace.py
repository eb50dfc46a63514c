"""Traces a user's Python functions into graphs, and collects the values that they capture."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise.rules import lines
from tilewise.rules.rules import Rules
from tilewise.rules.symbol import Recorder, Symbol, recorder_of

Array = Any
Rule = Callable[..., Any] | None


class Traced(NamedTuple):
    """`rules` is None when the functions change nothing."""

    rules: Rules | None
    numbers: tuple[int | float, ...]
    arrays: tuple[Array, ...]  # in the order of `rules.arrays`, each as the rule captured it


def trace(mask_mod: Rule, score_mod: Rule, like: Array) -> Traced:
    """Runs each function once, on stand-ins in the framework of `like`, which is the call's q.

    >>> trace(lambda b, h, q_idx, kv_idx: q_idx - kv_idx < 128, None, np.zeros((4, 8)))[:2]
    (Rules(mask=lt(sub(q_idx, kv_idx), number(0)), score=None), (128,))
    """
    recorder = _recorder(like)
    mask = None if mask_mod is None else _run(recorder, "mask_mod", mask_mod, 1)
    score = None if score_mod is None else _run(recorder, "score_mod", score_mod, 0)
    built = recorder.build(mask, score)
    numbers = tuple([recorder.numbers[place] for place in built.numbers])
    arrays = tuple([recorder.adopt(recorder.arrays[place]) for place in built.arrays])
    return Traced(built.rules, numbers, arrays)


def lookup(array: Array, *indices: Any) -> Array:
    """`array[indices]`, for a rule in any framework.

    A NumPy array cannot be indexed with a rule's arguments directly, so read it with this.
    There is one integer for each axis, and a negative one counts from the end.

    >>> import tilewise
    >>> document = np.array([0, 0, 1])
    >>> def same_document(b, h, q_idx, kv_idx):
    ...     return tilewise.lookup(document, q_idx) == tilewise.lookup(document, kv_idx)
    >>> same_document(0, 0, 1, np.arange(3))
    array([ True,  True, False])
    """
    if type(array) is not Symbol and not hasattr(array, "ndim"):
        array = np.asarray(array)
    recorder = recorder_of(indices)
    if recorder is not None:
        return recorder.index(array, indices)
    for index in indices if isinstance(array, np.ndarray) else ():
        if is_a("jax", "Array", index):
            return sys.modules["jax"].numpy.asarray(array)[indices]
        if is_a("torch", "Tensor", index):
            return sys.modules["torch"].asarray(array, device=index.device, copy=True)[indices]
    return array[indices]


def is_a(module: str, name: str, x: Any) -> bool:
    """`isinstance` for a class of a framework that need not be loaded."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def _recorder(like: Array) -> Recorder:
    if type(like) is np.ndarray:
        return Recorder(like)
    if is_a("torch", "Tensor", like):
        import tilewise.rules.from_torch

        return tilewise.rules.from_torch.recorder(like)
    if is_a("jax", "Array", like):
        import tilewise.rules.from_jax

        return tilewise.rules.from_jax.JaxRecorder(like)
    return Recorder(like)


def _run(recorder: Recorder, name: str, rule: Callable[..., Any], first: int) -> int:
    if not callable(rule):
        raise TypeError(f"{name} must be a function, got {type(rule).__name__}")
    place = recorder.place(recorder.run(rule, first))
    if recorder.lines[place] is None:
        recorder.lines[place] = lines.defined(rule)
    return place
