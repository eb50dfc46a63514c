"""Trees of draft tokens. A step stores their nodes in the given order, like any other tokens."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from tilewise.cache.tables import Integers
from tilewise.problem.call import integer, within
from tilewise.problem.sequences import enumerate_runs


class Forest:
    """The new tokens of a step that has trees. A sequence without a tree counts as a chain.

    Attributes:
        depth: `(tokens,)`, each token's distance from its root.
        first, last: `(tokens,)`, a token's number in a depth-first walk, and that of its last
            descendant. Token j is i or its ancestor if `first[j] <= first[i] <= last[j]`.
    """

    def __init__(self, names: Collection[Hashable], counts: Integers, parents: Any) -> None:
        if not isinstance(parents, Mapping):
            raise TypeError(
                f"parents must map each sequence's name to a list, got {type(parents).__name__}"
            )
        sequence, self.depth = enumerate_runs(counts)
        self.first, self.last = self.depth.copy(), counts[sequence] - 1
        self._counts, places = counts, {name: place for place, name in enumerate(names)}
        self._trees: dict[Hashable, tuple[int, list[int]]] = {}
        self._paths: dict[int, list[int]] = {}  # the accepted nodes, by the sequence's place
        ends = counts.cumsum()
        for name, given in parents.items():
            if name not in places:
                raise ValueError(f"parents has a tree for {name!r}, which is not part of the step")
            place = places[name]
            tree = _check_tree(f"parents[{name!r}]", given, int(counts[place]))
            self._trees[name], self._paths[place] = (place, tree), []
            rows = slice(ends[place] - len(tree), ends[place])
            self.depth[rows], self.first[rows], self.last[rows] = _walk(tree)

    def accept(self, name: Hashable, node: Any) -> bool:
        """Choose the path to `node`. Returns False if the sequence has no tree."""
        if name not in self._trees:
            return False
        (place, tree), path = self._trees[name], []
        node = within("node", node, -1, len(tree) - 1)
        while node >= 0:
            path.append(node)
            node = tree[node]
        self._paths[place] = path[::-1]
        return True

    def kept(self) -> Integers:
        """For each sequence, how many of its new tokens stay."""
        kept = self._counts.copy()
        kept[list(self._paths)] = [len(path) for path in self._paths.values()]
        return kept

    def moves(self) -> Integers:
        """`(3, moves)`: the sequence, index and new index of each accepted node that moves."""
        moves = [
            (place, node, rank)
            for place, path in self._paths.items()
            for rank, node in enumerate(path)
            if node != rank
        ]
        return np.array(moves, np.int64).reshape(-1, 3).T


def _check_tree(label: str, given: Any, count: int) -> list[int]:
    entries = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(entries, (list, tuple, range)):
        raise TypeError(f"{label} must be a list of ints, got {type(given).__name__}")
    if len(entries) != count:
        raise ValueError(
            f"{label} must have an entry for each of {count} tokens, got {len(entries)}"
        )
    tree = [integer(f"{label}[{i}]", parent) for i, parent in enumerate(entries)]
    for i, parent in enumerate(tree):
        if not -1 <= parent < i:
            raise ValueError(
                f"{label}[{i}] must be the index of an earlier token, or -1 for a root, "
                f"got {parent}"
            )
    return tree


def _walk(parents: list[int]) -> tuple[list[int], list[int], list[int]]:
    """`Forest`'s `depth`, `first` and `last` for one sequence."""
    nodes = range(len(parents))
    sizes = dict.fromkeys([-1, *nodes], 1)  # of subtrees; -1 stands above the roots
    for node in reversed(nodes):
        sizes[parents[node]] += sizes[node]
    depths, next_number, firsts = {-1: -1}, {-1: 0}, []
    for node, parent in enumerate(parents):
        depths[node] = depths[parent] + 1
        firsts.append(next_number[parent])
        next_number[node] = firsts[node] + 1
        next_number[parent] += sizes[node]
    return [depths[i] for i in nodes], firsts, [firsts[i] + sizes[i] - 1 for i in nodes]
