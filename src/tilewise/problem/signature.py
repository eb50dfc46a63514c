"""What all calls of one structure have in common, checked on the first of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewise.problem.call import Options, is_differentiable
from tilewise.problem.guards import GuardTracer
from tilewise.problem.record import Entry, Record, positions
from tilewise.problem.shapes import Problem, Shape, Spec, check_shapes


class Sizes(NamedTuple):
    """The position in the record of each size of the same name in `Problem`; 0 if there is none."""

    q_heads: int
    kv_heads: int
    q_len: int
    k_len: int
    new_len: int
    page_size: int
    pages: int


@dataclass(frozen=True)
class Signature:
    # The first call's problem. Later calls share only its dtypes, axes and head sizes.
    first: Problem
    entries: dict[str, Entry]  # of the inputs and indices
    sizes: Sizes
    batch: tuple[int, ...]  # the position of each batch size
    # Functions of a record. Call `guards` first, since it appends sizes that the others read.
    guards: Callable[[Record], bool]  # whether the call passes the checks as the first one did
    out_shape: Callable[[Record], Shape]
    gradient_shapes: dict[str, Callable[[Record], Shape]]  # see `Problem.gradient_shape`

    def problem(self, options: Options, record: Record) -> Problem:
        """The problem of any call of this structure."""
        return check_shapes(options, _specs(self.entries, record.__getitem__))


def trace_signature(options: Options, entries: dict[str, Entry], record: Record) -> Signature:
    """Check the shapes in `record`, and complete it as `Signature.guards` does."""
    first = check_shapes(options, _specs(entries, record.__getitem__))
    tracer = GuardTracer(record)
    # The head sizes are part of the structure.
    head_sizes = {entries[name].sizes.stop - 1 for name in "qv" if name in entries}
    traced = check_shapes(
        options, _specs(entries, lambda at: record[at] if at in head_sizes else tracer.size(at))
    )
    paging = (0, 0) if first.page_size is None else (traced.page_size, traced.specs["k"].shape[0])
    lengths: tuple[Any, ...] = traced.q_len, traced.k_len, traced.new_len, *paging
    sizes = Sizes(*map(tracer.position, (traced.q_heads, traced.kv_heads, *lengths)))
    batch = tuple(map(tracer.position, traced.batch))
    out_shape = tracer.getter(traced.out_shape)
    gradient_shapes = {
        name: tracer.getter(traced.gradient_shape(name))
        for name in entries
        if is_differentiable(name)
    }
    return Signature(first, entries, sizes, batch, tracer.guards(), out_shape, gradient_shapes)


def _specs(entries: dict[str, Entry], size: Callable[[int], Any]) -> dict[str, Spec]:
    return {
        name: Spec(tuple(map(size, positions(entry.sizes))), entry.dtype or "int64")
        for name, entry in entries.items()
    }
