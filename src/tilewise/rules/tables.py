"""The least and greatest entries of an array's runs, by which `bounds` bounds a look-up."""

from typing import Any, NamedTuple

from tilewise.rules import graph
from tilewise.rules.graph import Node


class Table(NamedTuple):
    """Has the dtype and shape of `array`, except that `axis` has `table_length(n)` entries.

    Along it, entry `level_start(n, level) + i` is the least or the greatest of the array's entries
    `i << level` up to `(i + 1) << level`, or up to its end. A NaN among them wins. The levels go
    from 0 to `n.bit_length()`, and the gaps between them may hold anything.
    """

    array: str
    axis: int
    greatest: bool

    @property
    def name(self) -> str:
        return f"{self.array}_{'greatest' if self.greatest else 'least'}_{self.axis}"

    def build(self, array: Any, xp: Any) -> Any:
        """From the array, with NumPy or torch for `xp`."""
        runs = xp.moveaxis(array, self.axis, -1)
        if "uint" in str(runs.dtype):  # a rule sees them as int64, and torch cannot order them
            runs = xp.asarray(runs, dtype=xp.int64)
        length, pick = runs.shape[-1], xp.maximum if self.greatest else xp.minimum
        shape = (*runs.shape[:-1], table_length(length))
        table = xp.zeros(shape, dtype=runs.dtype, device=runs.device)
        table[..., :length] = runs
        count = length
        for level in range(1, length.bit_length() + 1):
            runs = table[..., level_start(length, level - 1) :][..., :count]
            above = table[..., level_start(length, level) :]
            pairs, count = count // 2, (count + 1) // 2
            above[..., count - 1] = runs[..., -1]  # an odd one out has no partner
            above[..., :pairs] = pick(runs[..., : 2 * pairs : 2], runs[..., 1::2])
        return xp.moveaxis(table, -1, self.axis)


def level_start(length: Any, level: Any) -> Any:
    """For Python's integers and for traced ones."""
    return 2 * length - ((2 * length) >> level) + level


def table_length(length: Any) -> Any:
    return 2 * length + 64


def tables_of(*roots: Node) -> list[Table]:
    """The tables that these graphs of `bounds` read."""
    names = dict.fromkeys(node.key for node in graph.walk(*roots) if node.op == "read")
    parts = [name.split("_") for name in names if name not in graph.BROADCAST and "_" in name]
    return [Table(array, int(axis), kind == "greatest") for array, kind, axis in parts]
