"""A call's arrays as `(..., heads, rows, columns)`, and which sequence each query belongs to."""

from typing import Any

from tilewise.composite.toolkit import Toolkit
from tilewise.problem.call import Array, Arrays
from tilewise.problem.sequences import Sequences, resolve_sequences
from tilewise.problem.shapes import MAX_LENGTH, Problem


def with_heads(toolkit: Toolkit, x: Array, axes: str) -> Array:
    """`x` as `(..., heads, rows, columns)`. `axes` names the roles of its last axes."""
    if "d" not in axes:  # scales
        x, axes = x[..., None], axes + "d"
    if axes == "hd":
        return x[..., None, :] if x.ndim > 1 else x
    return x[None] if axes == "sd" else toolkit.swap(x, -3, -2) if axes == "shd" else x


def gather(x: Array, *indices: Array) -> Array:
    """`x[indices]`, as if x had been broadcast. An index outside it belongs to no visible pair."""
    if 0 in x.shape:
        return x.sum().reshape(()) != 0 if "bool" in str(x.dtype) else x.sum()
    own = zip(indices[len(indices) - x.ndim :], x.shape, strict=True)
    return x[tuple(index.clip(0, size - 1) for index, size in own)]


class Rows:
    """q, k and v of a call. If the queries are packed, the sequences' keys lie end to end too."""

    def __init__(self, toolkit: Toolkit, problem: Problem, inputs: Arrays, indices: Arrays) -> None:
        self._toolkit, self._problem, self._inputs = toolkit, problem, inputs
        self._indices = indices = {name: toolkit.adopt(x) for name, x in indices.items()}
        xp, options = toolkit.operations.xp, problem.options
        reach = options.left, options.right
        if toolkit.operations.integer == "int32":
            reach = min(options.left, MAX_LENGTH), min(options.right, MAX_LENGTH)
        self.sequences = resolve_sequences(problem, indices, reach, toolkit.adopt, xp)
        self._number = self._number_sequences()
        self.q = toolkit.operations.cast(self._rows_of("q"), toolkit.operations.real)
        self._capacity = problem.k_len
        if "key_indices" not in inputs:  # or else only the listed keys are read, by `take`
            self.k = self._stored("k")
            self.v = self._stored("v") if "v" in inputs else self.k[..., :0]

    def locate(self, start: Any, stop: Any) -> tuple[Array, Array, Sequences]:
        """For each of these queries: its sequence's number, its row there, and that sequence.

        Each broadcasts to `(..., 1, queries, 1)`.
        """
        xp, rows = self._toolkit.operations.xp, self._toolkit.arange(start, stop)[:, None]
        if not self._problem.packed:
            number, *fields = (x[..., None, None, None] for x in (self._number, *self.sequences))
            return number, rows, Sequences(*fields)
        # The rows past the last offset get one more sequence, which is empty.
        number = (rows >= self._indices["cu_seqlens_q"][1:]).sum(-1)[:, None]
        spare = self._toolkit.arange(0, 1)
        fields = [xp.concatenate([x + 0 * self._number, spare])[number] for x in self.sequences]
        sequences = Sequences(*fields)
        if self._problem.options.kind == "cached":
            sequences = sequences._replace(k_first=number * self._capacity)
        return number, rows - sequences.q_first, sequences

    def unravel(self, number: Array) -> list[Array]:
        """A sequence's index along each batch axis."""
        indices: list[Array] = []
        for size in reversed(self._problem.batch):
            size = self._toolkit.adopt(size).clip(1)  # ONNX takes no remainder by a dynamic size
            indices, number = [number % size, *indices], number // size
        return indices

    def take(self, name: str, number: Array, head: Array, key: Array) -> Array:
        """These rows of the keys or the values, in the accumulator type, on one more axis."""
        operations, problem = self._toolkit.operations, self._problem
        leading = self.unravel(number)
        if (size := problem.page_size) is not None:
            leading, key = [gather(self._indices["block_table"], number, key // size)], key % size

        def rows(name: str) -> Array:
            x = self._rows_of(name)
            if problem.options.kind != "cached":  # so that a gradient is summed in the wider type
                x = operations.cast(x, operations.real)
            if 0 in x.shape:  # there is nothing to index
                zeros = 0 * key[..., None] * self._toolkit.arange(0, x.shape[-1])
                return (
                    operations.cast(zeros, operations.real)
                    + operations.cast(x, operations.real).sum()
                )
            own = zip((*leading, head, key)[::-1], x.shape[-2::-1], strict=False)
            places = [index.clip(0, length - 1) for index, length in own]
            return operations.cast(x[tuple(places[::-1])], operations.real)

        return rows(name) * rows(f"{name}_scale") if f"{name}_scale" in self._inputs else rows(name)

    def _number_sequences(self) -> Array:
        number = self._toolkit.adopt(0)
        for size in self._problem.batch:
            number = number[..., None] * size + self._toolkit.arange(0, size)
        return number

    def _rows_of(self, name: str) -> Array:
        return with_heads(self._toolkit, self._inputs[name], self._problem.axes[name])

    def _stored(self, name: str) -> Array:
        """The keys or the values, in the accumulator type."""
        toolkit, operations = self._toolkit, self._toolkit.operations
        x = operations.cast(self._from_pages(name), operations.real)
        if f"{name}_scale" in self._inputs:
            x = x * operations.cast(self._from_pages(f"{name}_scale"), operations.real)
        self._capacity = x.shape[-2]
        if self._problem.packed and self._problem.options.kind == "cached":
            x = operations.xp.broadcast_to(x, (*self._problem.batch, *x.shape[-3:]))
            x = _join(toolkit.swap(x, 0, 1))
        return x

    def _from_pages(self, name: str) -> Array:
        x, toolkit = self._rows_of(name), self._toolkit
        if self._problem.page_size is None or "s" not in self._problem.axes[name]:
            return x
        table, lengths = self._indices["block_table"], toolkit.contents(self.sequences.k_len)
        if lengths is not None:  # the other entries are not in use
            table = table[:, : -(-int(lengths.max(initial=0)) // self._problem.page_size)]
        return _join(toolkit.swap(x[table.clip(0, x.shape[0] - 1)], 1, 2))


def _join(x: Array) -> Array:
    """`(..., runs, rows, columns)` as `(..., runs * rows, columns)`."""
    return x.reshape((*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1]))
