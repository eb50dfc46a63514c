"""The formula of attention, for one block of queries after another."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tilewise.composite.dropout import keep_mask
from tilewise.composite.keys import KeyLists, KeyRange
from tilewise.composite.rows import Rows, gather
from tilewise.composite.toolkit import Toolkit
from tilewise.problem import selection, softmax, visibility
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.shapes import Problem
from tilewise.rules import builtin, derivative, graph
from tilewise.rules.evaluate import evaluate

BLOCK_PAIRS = 2**23  # queries times keys in a block, which holds a few arrays of that size
PER_ROW = ("lse", "row_max", "row_sum", "max")
FLOAT32_MAX = float(np.finfo(np.float32).max)


def attend(toolkit: Toolkit, problem: Problem, call: Call) -> Arrays:
    """Every output of a call that has been checked, and whose append has been made."""
    parts: dict[str, list[Array]] = {name: [] for name in ("unrounded", *PER_ROW)}
    for _, block in blocks(toolkit, problem, call):
        if problem.options.kind == "mass":  # keep only a running total, so memory stays linear
            block["unrounded"] = sum(parts["unrounded"], block["unrounded"].sum(-2))
            parts["unrounded"].clear()
        for name, x in block.items():
            parts[name].append(x)
    concatenate = toolkit.operations.xp.concatenate
    outputs = {
        name: x[0] if len(x) == 1 else concatenate(x, query_axis(problem, name))
        for name, x in parts.items()
    }
    return outputs | {"out": toolkit.operations.cast(outputs["unrounded"], problem.out_dtype)}


def query_axis(problem: Problem, output: str) -> int:
    return (-3 if problem.axes["out"] == "shd" else -2) + (output in PER_ROW)


def blocks(toolkit: Toolkit, problem: Problem, call: Call) -> Iterator[tuple[Any, Arrays]]:
    """For each block of queries: its first query, and its share of "unrounded" and `PER_ROW`."""
    rows = Rows(toolkit, problem, call.inputs, call.indices)
    bounds = [(0, problem.q_len)]
    if not toolkit.one_block and problem.q_len:
        size = max(BLOCK_PAIRS // max(_elements_per_query(problem, rows), 1), 1)
        starts = {*range(0, problem.q_len, size)}
        # A block ends with its sequence, or a NaN would reach the gradients of the next one.
        if problem.packed and (b := toolkit.contents(rows.locate(0, problem.q_len)[0])) is not None:
            starts.update((np.flatnonzero(np.diff(b.ravel())) + 1).tolist())
        bounds = list(pairwise([*sorted(starts), problem.q_len]))

    def as_output(x: Array) -> Array:
        axes = problem.axes["out"]
        return x[0] if axes == "sd" else toolkit.swap(x, -3, -2) if axes == "shd" else x

    for start, stop in bounds:
        out, *numbers = map(as_output, _Block(toolkit, problem, call, rows, start, stop).attend())
        per_row = {name: x[..., 0] for name, x in zip(PER_ROW, numbers, strict=True)}
        yield start, {"unrounded": out} | per_row


def _elements_per_query(problem: Problem, rows: Rows) -> int:
    """What one query adds to a block's largest arrays: its scores, and any gathered rows."""
    heads = math.prod(() if problem.packed else problem.batch) * problem.q_heads
    if "key_indices" not in problem.specs:
        return int(heads * rows.k.shape[-2])
    keys = problem.specs["key_indices"].shape[-1] * selection.block_size(problem)
    columns = (problem.head_size + problem.value_size) // max(problem.heads_per_list, 1)
    return int(heads * (keys * max(columns, 1) + (0 if problem.value_size else problem.k_len)))


class _Block:
    """Some queries against the keys that they may see. Arrays are `(..., heads, queries, keys)`."""

    def __init__(
        self, toolkit: Toolkit, problem: Problem, call: Call, rows: Rows, start: Any, stop: Any
    ) -> None:
        self._toolkit, self._problem, self._call = toolkit, problem, call
        self._operations, xp = toolkit.operations, toolkit.operations.xp
        self._b, self._i, sequence = rows.locate(start, stop)
        band, keys = (sequence.lower, sequence.upper), (sequence.k_start, sequence.k_stop)
        first, last = visibility.span(self._i, *band, *keys, xp.minimum, xp.maximum)
        last = xp.where(visibility.visible(self._i, sequence.q_start, sequence.q_stop), last, first)

        self._rows, self._queries = rows, slice(start, stop)
        self._keys = (
            KeyLists(toolkit, problem, call, rows, self._b, self._queries)
            if "key_indices" in call.inputs
            else KeyRange(toolkit, problem, rows, sequence, (first, last))
        )
        self._q, self._j = rows.q[..., self._queries, :], self._keys.j
        self._h = toolkit.arange(0, problem.q_heads)[:, None, None]
        self._p, self._t = self._i + sequence.q_offset, self._j + sequence.k_offset
        self._in_band = visibility.visible(self._j, first, last)
        self._in_sequence = self._i < sequence.q_len

    def attend(self) -> tuple[Array, ...]:
        """The output, and then those of `PER_ROW`, which have a last axis of size 1."""
        operations, xp, options = self._operations, self._operations.xp, self._call.options
        scores = self._scores()
        sink = self._per_head("sinks", absent=-math.inf)
        nothing = xp.zeros_like(scores.sum(-1)[..., None]) - math.inf  # for a block with no keys
        largest = xp.amax(xp.concatenate([operations.detach(scores), nothing], -1), -1)[..., None]
        row_max, base, _ = softmax.advance(
            largest, operations.detach(sink), xp.maximum, xp.where, xp.exp
        )
        weights = xp.exp(scores - base)
        row_sum = weights.sum(-1)[..., None] + xp.exp(sink - base)
        factor, lse = softmax.normalise(row_max, row_sum, xp.where, xp.log)
        if options.dropout:
            zero = operations.array(0, operations.integer)
            numbering = (zero, zero) if options.broadcast_dropout else (self._b, self._h)
            places = *numbering, self._p, self._t
            kept = keep_mask(operations, options.dropout, self._call.inputs["seed"], *places)
            weights, factor = xp.where(kept, weights, 0.0), factor / (1 - options.dropout)
        visible = scores != -math.inf
        if "v" in self._call.inputs:
            out = self._sum_values(weights, visible) * factor
        else:
            out = self._keys.spread(xp.where(visible, weights * factor, 0.0))
        return out, lse, row_max, row_sum, largest

    def _sum_values(self, weights: Array, visible: Array) -> Array:
        operations, xp = self._operations, self._operations.xp
        if not self._problem.packed or isinstance(self._keys, KeyLists):
            return self._keys.product(weights, self._only_seen(self._keys.v, visible))
        # Sequences share this product, so a value that is not finite is kept out of it. So is the
        # weight of a hidden key, which is NaN in a row whose largest score is.
        weights = xp.where(visible, weights, 0.0)
        junk = (~(abs(self._keys.v) < math.inf)).any(-1)[..., None]
        sees_junk = (
            self._keys.product(*(operations.cast(x, operations.real) for x in (visible, junk))) > 0
        )
        return xp.where(
            sees_junk, math.nan, self._keys.product(weights, xp.where(junk, 0.0, self._keys.v))
        )

    def _scores(self) -> Array:
        """The scores after all rules. A hidden pair gets -inf, and affects no gradient."""
        operations, xp, (options, inputs, _) = self._operations, self._operations.xp, self._call
        rules = builtin.compose(options.rules, bool(options.softcap), inputs)
        known = {graph.B: self._b, graph.H: self._h, graph.Q_IDX: self._p, graph.KV_IDX: self._t}
        known[graph.SOFTCAP] = operations.array(options.softcap or 0.0, operations.real)
        known[builtin.SLOPE] = self._per_head("alibi_slopes", absent=0.0)
        if "mask" in inputs:
            known[builtin.MASK] = self._per_pair(inputs["mask"])
        if "bias" in inputs:
            known[builtin.BIAS] = _widen(self._toolkit, self._per_pair(inputs["bias"]))

        def value(root: graph.Node) -> Array:
            return evaluate([root], known, inputs, options.numbers, operations)[0]

        visible = self._in_band & value(graph.all_of(rules.mask, rules.unhidden)) & (self._h >= 0)
        q = xp.where(visible.any(-1)[..., None], self._q, 0.0)
        k = self._toolkit.swap(self._only_seen(self._keys.k, visible), -2, -1)
        known[graph.SCORE] = self._keys.product(q, k) * self._problem.scale
        for place, fault in enumerate(rules.faults):
            failed = self._toolkit.contents((self._in_band & value(fault)).any())
            if failed and options.rules is not None:
                raise options.rules.error(place)
        if rules.score is not graph.SCORE:
            if options.rules is not None and options.rules.score is not None:
                visible = visible & (operations.detach(value(rules.score)) != -math.inf)
            for leaf in derivative.leaves(rules.score):
                x = value(leaf)
                known[leaf] = xp.where(visible, x, operations.detach(x))
        scores = xp.where(visible, value(rules.score), -math.inf)
        if rules.faults:  # where no error could be raised, the row is NaN
            scores = xp.where(self._in_band & value(graph.any_of(*rules.faults)), math.nan, scores)
        if isinstance(self._keys, KeyLists):
            scores = xp.where(self._keys.outside, math.nan, scores)
        return scores + xp.zeros_like(known[graph.SCORE])

    def _only_seen(self, rows: Array, visible: Array) -> Array:
        """Replace the keys or values that no query sees by zeros, since 0 * NaN is NaN."""
        return self._operations.xp.where(self._keys.seen(visible)[..., None], rows, 0.0)

    def _per_head(self, name: str, absent: float) -> Array:
        """This block's part of an input that broadcasts to `(..., Hq)`, such as the sinks."""
        operations, x = self._operations, self._call.inputs.get(name)
        if x is None:
            return operations.array(absent, operations.real)
        x = _widen(self._toolkit, x)
        if not self._problem.packed:
            return x[..., None, None]
        return operations.xp.where(self._in_sequence, gather(x, self._b, self._h), absent)

    def _per_pair(self, x: Array) -> Array:
        """This block's part of a mask or a bias."""
        if self._problem.packed or isinstance(self._keys, KeyLists):
            return gather(x, *self._rows.unravel(self._b), self._h, self._i, self._j)
        if self._toolkit.one_block:
            return x
        parts = zip(x.shape[::-1], (self._keys.span, self._queries), strict=False)
        return x[(..., *[slice(None) if size == 1 else part for size, part in parts][::-1])]


def _widen(toolkit: Toolkit, x: Array) -> Array:
    """`x` in the accumulator type. A finite float64 stays finite, so that it hides no key."""
    operations = toolkit.operations
    if x.itemsize == 8 and operations.real == "float32":
        x = operations.xp.where(abs(x) == math.inf, x, x.clip(-FLOAT32_MAX, FLOAT32_MAX))
    return operations.cast(x, operations.real)
