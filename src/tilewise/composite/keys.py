"""The keys that a block of queries meets: one range for all of them, or a list for each."""

from typing import Any

from tilewise.composite.rows import Rows, with_heads
from tilewise.composite.toolkit import Toolkit
from tilewise.problem import selection
from tilewise.problem.call import Array, Call
from tilewise.problem.sequences import Sequences
from tilewise.problem.shapes import Problem


class KeyRange:
    """`k` and `v` are `(..., KV heads, keys, columns)`."""

    def __init__(
        self, toolkit: Toolkit, problem: Problem, rows: Rows, sequence: Sequences, band: Any
    ) -> None:
        """`band` has each query's first key, and the one after its last."""
        self._toolkit, self._problem = toolkit, problem
        first, last = (x + sequence.k_first for x in band)
        self.span = slice(*self._span(first, last, rows.k.shape[-2]))
        self.k, self.v = rows.k[..., self.span, :], rows.v[..., self.span, :]
        self.j = toolkit.arange(self.span.start, self.span.stop) - sequence.k_first

    def product(self, x: Array, y: Array) -> Array:
        """`x @ y`, where the heads of x are the query heads and those of y the KV heads."""
        heads, group, queries = self._problem.kv_heads, self._problem.group, x.shape[-2]
        grouped = x.reshape((*x.shape[:-3], heads, group * queries, x.shape[-1]))
        product = self._toolkit.matmul(grouped, y)
        return product.reshape((*product.shape[:-3], heads * group, queries, product.shape[-1]))

    def seen(self, visible: Array) -> Array:
        """For each row of `k`, whether some query sees it."""
        seen, problem = visible.any(-2), self._problem
        seen = seen.reshape((*seen.shape[:-2], problem.kv_heads, problem.group, seen.shape[-1]))
        return seen.any(-2)

    def spread(self, x: Array) -> Array:
        """x, which has a column for each of these keys, with zeros for all the others."""
        if self._toolkit.one_block:
            return x
        xp, sizes = (
            self._toolkit.operations.xp,
            (self.span.start, self._problem.k_len - self.span.stop),
        )
        before, after = (_zeros(self._toolkit, x, size) for size in sizes)
        return xp.concatenate([before, x, after], -1)

    def _span(self, first: Array, last: Array, keys: Any) -> tuple[Any, Any]:
        """The rows of k that hold every key in sight; all of them, if that is not known."""
        starts, stops = map(self._toolkit.contents, (first + 0 * last, last + 0 * first))
        if starts is None or stops is None:
            return 0, keys
        some = starts < stops
        return (int(starts[some].min()), int(stops[some].max())) if some.any() else (0, 0)


class KeyLists:
    """`k` and `v` are gathered, as `(..., lists of a query, queries, keys, columns)`."""

    def __init__(
        self, toolkit: Toolkit, problem: Problem, call: Call, rows: Rows, b: Array, queries: slice
    ) -> None:
        self._toolkit, xp = toolkit, toolkit.operations.xp
        self._share = problem.heads_per_list
        self._lists = problem.kv_heads if problem.shares_lists else problem.q_heads
        entries, outside = _sorted_entries(toolkit, problem, call, queries)
        previous = xp.concatenate([entries[..., :1] * 0 - 1, entries[..., :-1]], -1)
        block = selection.block_size(problem)
        keys = entries[..., None] * block + toolkit.arange(0, block)
        # An entry that does not count gets the key -1, which lies outside every band.
        keys = xp.where(selection.counts(entries, previous)[..., None], keys, -1)
        keys = keys.reshape((*entries.shape[:-1], entries.shape[-1] * block))

        kv_head = toolkit.arange(0, self._lists)[:, None, None]
        kv_head = kv_head if problem.shares_lists else kv_head // problem.group
        keys = keys + 0 * (kv_head + b + toolkit.arange(queries.start, queries.stop)[:, None])
        self.k, self._k_len = rows.take("k", b, kv_head, keys), problem.k_len
        self.v = rows.take("v", b, kv_head, keys) if "v" in call.inputs else self.k[..., :0]
        of_head = toolkit.arange(0, problem.q_heads) // (self._share or 1)
        self.j = keys[..., of_head, :, :]
        self.outside = (outside | (kv_head < 0))[..., of_head, :, :]  # the rows with a bad entry

    def product(self, x: Array, y: Array) -> Array:
        """`x @ y`, where x has a row for each head and query, and y a matrix for each list."""
        swap = self._toolkit.swap
        product = swap(self._toolkit.matmul(swap(self._by_list(x), -3, -2), y), -3, -2)
        return product.reshape((*product.shape[:-4], x.shape[-3], *product.shape[-2:]))

    def seen(self, visible: Array) -> Array:
        """For each row of `k`, whether some head sees it."""
        return self._by_list(visible).any(-3)

    def spread(self, x: Array) -> Array:
        """x, which has a column for each listed key, with a column for each row of k instead."""
        operations, size = self._toolkit.operations, self._k_len
        # The entries that stand for no key go to a spare column.
        columns = operations.xp.where((self.j >= 0) & (self.j < size), self.j, size)
        columns = operations.xp.broadcast_to(columns, x.shape)
        return operations.scatter(_zeros(self._toolkit, x, size + 1), columns, x)[..., :-1]

    def _by_list(self, x: Array) -> Array:
        return x.reshape((*x.shape[:-3], self._lists, self._share, *x.shape[-2:]))


def _zeros(toolkit: Toolkit, like: Array, columns: Any) -> Array:
    operations = toolkit.operations
    row = operations.cast(0 * toolkit.arange(0, columns), operations.real)
    return operations.xp.zeros_like(like.sum(-1))[..., None] + row


def check_entries(toolkit: Toolkit, problem: Problem, call: Call) -> None:
    """Raise for an entry past the last key, if the contents are known."""
    entries = call.inputs["key_indices"]
    if toolkit.contents(_is_outside(toolkit, problem, entries).any()):
        contents: Array = toolkit.contents(entries)
        selection.check_largest_entry(int(contents.max()), problem.k_len, problem.options)


def _is_outside(toolkit: Toolkit, problem: Problem, given: Array) -> Array:
    entries = toolkit.adopt(given)
    outside = entries >= selection.entry_count(problem.k_len, problem.options.key_block)
    unsigned = problem.specs["key_indices"].dtype.startswith("u")  # a huge one has wrapped
    return outside | (entries < 0) if unsigned else outside


def _sorted_entries(
    toolkit: Toolkit, problem: Problem, call: Call, queries: slice
) -> tuple[Array, Array]:
    """(the lists of these queries; whether each has an entry past the last key)."""
    xp = toolkit.operations.xp
    given = with_heads(toolkit, call.inputs["key_indices"], problem.axes["key_indices"])
    if not toolkit.one_block and given.ndim > 1 and given.shape[-2] != 1:
        given = given[..., queries, :]
    outside = _is_outside(toolkit, problem, given)
    entries = xp.sort(xp.where(outside, -1, toolkit.adopt(given)), -1)
    return entries[0] if isinstance(entries, tuple) else entries, outside.any(-1)[..., None]
