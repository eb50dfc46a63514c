"""A `mask_mod` as a picture, for a terminal or a notebook."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.problem.call import flag, integer, within
from tilewise.rules.tile_counts import Mask
from tilewise.rules.trace import trace

_SHADES = ("· ", "░░", "▒▒", "▓▓", "██")  # from no visible pair to all
_SVG_PIXELS = 320


@dataclass(frozen=True, repr=False, eq=False)
class Picture:
    """Queries run down and keys across. Print it, or let a notebook draw it."""

    cells: NDArray[np.float64]  # the share of each cell's pairs that are visible
    visible: float  # the share of all pairs that are visible
    work: float  # the share of the tiles that hold a visible pair, which must be computed
    tile: int

    def __repr__(self) -> str:
        shades = np.where(self.cells == 1, 4, np.ceil(self.cells * 3)).astype(int)
        rows = ("".join(_SHADES[shade] for shade in row).rstrip() for row in shades)
        return "\n".join((*rows, self._caption()))

    def _repr_html_(self) -> str:
        rows, columns = self.cells.shape
        squares = "".join(
            f'<rect x="{column}" y="{row}" width="1" height="1" '
            f'opacity="{0.2 + 0.8 * self.cells[row, column]:.2f}"/>'
            for row, column in np.argwhere(self.cells)
        )
        return (
            f'<figure><svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {columns} {rows}" '
            f'width="{_SVG_PIXELS * columns // max(rows, columns)}" fill="#2563eb" '
            'shape-rendering="crispEdges"><rect width="100%" height="100%" fill="#8882"/>'
            f"{squares}</svg><figcaption>{self._caption()}</figcaption></figure>"
        )

    def _caption(self) -> str:
        visible, work = (f"{100 * share:.3g}%" for share in (self.visible, self.work))
        return f"{visible} of the pairs are visible, in {work} of the tiles"


def picture(
    mask_mod: Callable[..., Any],
    queries: int,
    keys: int | None = None,
    *,
    causal: bool = False,
    q_offset: int | None = None,
    b: int = 0,
    h: int = 0,
    tile: int = 64,
    cells: int = 32,
    like: Any = None,
) -> Picture:
    """Draw which pairs of a query and a key a rule leaves visible, for one sequence and head.

    Args:
        mask_mod: the rule, as for `attention`.
        queries, keys: the two lengths. `keys` defaults to `queries`.
        causal, q_offset: as for `attention`.
        b, h: the sequence and the head to show.
        tile: the side of a tile, in queries and in keys.
        cells: the most cells along a side of the picture. A cell is one tile or more.
        like: for a rule that is written with JAX, any JAX array.

    Returns:
        A `Picture`. Its `visible` is the share of the pairs that are visible, and its `work` the
        share of the tiles that hold any of them.

    >>> picture(lambda b, h, q_idx, kv_idx: q_idx - kv_idx < 100, 256, causal=True)
    ▒▒· · ·
    ▓▓▒▒· ·
    ░░▓▓▒▒·
    · ░░▓▓▒▒
    31.5% of the pairs are visible, in 56.2% of the tiles
    """
    queries = within("queries", queries, 1)
    keys = queries if keys is None else within("keys", keys, 1)
    tile, cells = within("tile", tile, 1, 1024), within("cells", cells, 1, 1024)
    q_offset = keys - queries if q_offset is None else integer("q_offset", q_offset)
    if like is None:  # tracing for torch also follows NumPy's functions and arrays
        like = (sys.modules.get("torch") or np).zeros(0)
    traced = trace(mask_mod, None, like)
    mask = Mask(traced, (queries, keys), q_offset, flag("causal", causal))

    tiles = [-(-length // tile) for length in (queries, keys)]
    doublings = (-(-max(tiles) // cells) - 1).bit_length()
    totals = mask.count(integer("b", b), integer("h", h), (tile, tile), doublings)
    sides = (np.diff([*range(0, n, tile << doublings), n]) for n in (queries, keys))
    return Picture(
        totals.pairs / np.outer(*sides),
        int(totals.pairs.sum()) / (queries * keys),
        int(totals.tiles.sum()) / (tiles[0] * tiles[1]),
        tile,
    )
