"""A rank's kernel calls, and their partial results joined in the accumulator type."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise.arrays import passes
from tilewise.arrays.torch.operators import run_backward
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.distributed.schedule import Piece, Rows
from tilewise.problem import softmax
from tilewise.problem.call import Arrays, Call, Options, is_captured, present

PER_HEAD = ("sinks", "alibi_slopes")


class Partial(NamedTuple):
    """Attention over some of the keys. The row statistics have a last axis of size 1."""

    out: Tensor
    row_max: Tensor
    row_sum: Tensor
    max: Tensor  # the largest score, which unlike `row_max` leaves out the sink

    def join(self, other: "Partial") -> None:
        """Merge the result for the same queries over other keys into this one, in place."""
        row_max, base, rescale = softmax.advance(
            self.row_max, other.row_max, torch.maximum, torch.where, torch.exp
        )
        added = other.row_sum * torch.exp(other.row_max - base)
        self.row_sum.mul_(rescale).add_(added)
        self.row_max.copy_(row_max)
        torch.maximum(self.max, other.max, out=self.max)
        factor, _ = softmax.normalise(row_max, self.row_sum, torch.where, torch.log)
        self.out.lerp_(other.out, added * factor)

    def finish(self) -> Arrays:
        """The outputs by name. "out" is still in the accumulator type."""
        _, lse = softmax.normalise(self.row_max, self.row_sum, torch.where, torch.log)
        rows = {"lse": lse, "row_max": self.row_max, "row_sum": self.row_sum, "max": self.max}
        return {"out": self.out} | {name: x.squeeze(-1) for name, x in rows.items()}


class Heads(NamedTuple):
    """The KV heads from `start` to `stop` of `total`, with their query heads."""

    start: int
    stop: int
    total: int


def map_upstream(upstream: Arrays, view: Callable[[Tensor], Tensor]) -> Arrays:
    """Apply `view` to each array. One with a number for each row gets a last axis meanwhile."""
    return {
        name: view(x) if name in ("unrounded", "d_out") else view(x[..., None])[..., 0]
        for name, x in upstream.items()
    }


class Local(NamedTuple):
    """This rank's part of a call. Each array has a head axis that is not broadcast."""

    options: Options
    inputs: Arrays

    @property
    def axis(self) -> int:
        """The sequence axis of q, k, v and `out`."""
        return -2 if self.options.layout == "bhsd" else -3

    def rows(self, x: Tensor, rows: Rows) -> Tensor:
        return x.narrow(self.axis, *rows.extent)

    @property
    def head_axis(self) -> int:
        return -3 if self.options.layout == "bhsd" else -2

    def heads(self, x: Tensor, heads: Heads, axis: int | None = None) -> Tensor:
        axis = axis or self.head_axis
        group = x.shape[axis] // heads.total
        return x.narrow(axis, heads.start * group, (heads.stop - heads.start) * group)

    def each(self, inputs: dict[str, Tensor], heads: Heads) -> dict[str, Tensor]:
        """Cut these inputs, or their gradients, down to `heads`."""
        headed = {name: x for name, x in inputs.items() if name != "seed" and not is_captured(name)}
        return inputs | {
            name: self.heads(x, heads, -1 if name in PER_HEAD else None)
            for name, x in headed.items()
        }

    def part(self, heads: Heads) -> "Local":
        return Local(self.options, self.each(self.inputs, heads))

    def forward(self, piece: Piece, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Partial:
        outputs = passes.forward(TENSORS, self._call(piece, k, v, sinks), "all")
        rows = (outputs[name][..., None] for name in ("row_max", "row_sum", "max"))
        return Partial(outputs["unrounded" if "unrounded" in outputs else "out"], *rows)

    @property
    def fallible(self) -> bool:
        """Whether a rule may read outside an array, or divide by zero."""
        return self.options.rules is not None and bool(self.options.rules.fallible)

    def accumulate(
        self, total: Partial, piece: Piece, k: Tensor, v: Tensor, faults: list[IndexError]
    ) -> None:
        try:
            part = self.forward(piece, k, v)
        except IndexError as error:
            faults.append(error)
        else:
            Partial(*(self.rows(x, piece.queries) for x in total)).join(part)

    def backward(
        self, piece: Piece, k: Tensor, v: Tensor, upstream: Arrays, wanted: Collection[str]
    ) -> Arrays:
        """This piece's part of the gradients, in the accumulator type."""
        call = self._call(piece, k, v, self.inputs["sinks"] if "sinks" in wanted else None)
        rows = map_upstream(upstream, lambda x: self.rows(x, piece.queries))
        return run_backward(call, rows, wanted, rounded=False)

    def _call(self, piece: Piece, k: Tensor, v: Tensor, sinks: Tensor | None) -> Call:
        q = self.rows(self.inputs["q"], piece.queries)
        k, v = self.rows(k, piece.keys), self.rows(v, piece.keys)
        inputs = present(**self.inputs | {"q": q, "k": k, "v": v, "sinks": sinks})
        return Call(self.options._replace(return_max=True), inputs, piece.indices)
