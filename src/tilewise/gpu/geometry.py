"""A problem as the kernels take it: its `Params`, its `Config` and the grids that cover it."""

import math
from typing import Any

import torch

from tilewise.gpu import tiles
from tilewise.gpu.chip import Chip
from tilewise.gpu.kernels.arguments import Config, Grid, Params, Sequence, Sources
from tilewise.gpu.launch import ALIGNMENT, Long, multiple
from tilewise.gpu.rules import gathers, rule_functions
from tilewise.gpu.tiles import Tiles, cdiv, next_power_of_2
from tilewise.problem import dropout
from tilewise.problem.shapes import Problem, Strides

UNIT: Any = None  # a stride of 1, known to the compiler; see `schedule.step`
COMMON_PAGE_SIZES = [2**n for n in range(9)]
PROMPT = 256  # A pack with this many tokens beyond one for each sequence holds a prompt.

_TOGETHER = frozenset(("q", "k", "v", "out", "unrounded", "terms", "shares"))  # aligned, or none is
_STRIDED = {"q", "k", "v", "mask", "bias", "sinks", "alibi_slopes", "k_scale", "v_scale"}
_ABSENT: dict[str, Strides | None] = dict.fromkeys(Sources._fields)


class Geometry:
    def __init__(
        self, problem: Problem, sources: Sources, sequence: Sequence, chip: Chip, aligned: bool
    ) -> None:
        """`aligned` says whether the addresses of q, k, v and the results are."""
        self.problem, self.chip = problem, chip
        self.count = math.prod(problem.batch)
        self.itemsize = sources.q.itemsize
        self.rows = _typical_rows(problem, self.count)
        self.width = max(problem.head_size, problem.value_size)
        self._by_role = {
            name: problem.strides(name, x.shape, x.stride())
            for name, x in zip(Sources._fields, sources, strict=True)
            if x is not None and name in _STRIDED
        }
        # q, k and v are taken together, which keeps the number of kernels down.
        self.regular = aligned and all(map(self.is_regular, "qkv", sources))
        self.aligned = _TOGETHER if self.regular else frozenset()
        for name, x in ("mask", sources.mask), ("bias", sources.bias):
            if x is not None and self.is_regular(name, x):
                self.aligned |= {name}

        options, page_size = problem.options, problem.page_size or 0
        self.params = Params(
            self._strides(sources),
            self._result_rows(problem.out_shape[:-1]),
            self._result_rows(problem.gradient_shape("k")[:-1]),
            sequence,
            problem.batch or (1,),
            self.count,
            problem.q_heads,
            problem.group,
            page_size,
            problem.scale,
            options.softcap or 0.0,
            dropout.threshold(options.dropout),
            1 / (1 - options.dropout),
            1 if options.broadcast_dropout else None,
        )
        slab = tiles.SLAB if self.width > tiles.WIDEST[self.itemsize] else 0
        plain = sources.alibi_slopes is None and not options.softcap
        fast = self.itemsize == 2 and not slab
        rules = rule_functions(options.rules)
        self.listed = sources.lists and sources.lists.length * sources.lists.block  # keys a row
        if self.listed is not None:  # listed keys have no ranges to test
            rules = rules._replace(tile_test=None)
        hiders = sources.mask, sources.bias, options.rules, sources.lists
        fused = fast and sources.bias is None and rules.score_mod is None
        self.config = Config(
            problem.head_size,
            problem.value_size,
            slab,
            precision="bf16x6" if self.itemsize == 4 and not chip.interpreted else "ieee",
            fast=fast,
            fused=fused,
            deferred=fused and plain and problem.scale > 0,
            softcap=bool(options.softcap),
            approximate_tanh=self.itemsize == 2 and not chip.interpreted,
            packed=problem.packed,
            paged=problem.page_size is not None,
            page_size=page_size if page_size in COMMON_PAGE_SIZES else 0,
            native_float8=chip.capability >= 89,
            rules=rules,
            masked=any(x is not None for x in hiders),
        )

    def by_role(self, name: str, x: torch.Tensor) -> Strides:
        """The strides of `x`, which is the input `name` or has the axes of `name`."""
        return self._by_role.get(name) or self.problem.strides(name, x.shape, x.stride())

    def is_regular(self, name: str, x: torch.Tensor) -> bool:
        """Whether each row of `x` is contiguous and aligned."""
        batch, head, row, column = self.by_role(name, x)
        steps = math.gcd(*batch, head, row) * x.itemsize
        return column == 1 and row < 2**31 and (steps | x.data_ptr()) % ALIGNMENT == 0

    def strides(self, name: str, x: torch.Tensor, regular: bool = False) -> Strides:
        """As a kernel's argument."""
        batch, head, row, column = self.by_role(name, x)
        if not regular:
            return as_argument(Strides(batch, head, row, column))
        divisor = ALIGNMENT // x.itemsize
        long, short = multiple(Long, divisor), multiple(int, divisor)
        return Strides(tuple(map(long, batch or (0,))), long(head), short(row), UNIT)

    def grid(self, heads: int, rows: int, size: int, streamed: int) -> Grid:
        """For tiles of `size` over the `rows` of each head, which meets `streamed` other rows."""
        problem = self.problem
        if problem.packed:
            return Grid(heads, heads, rows // size + self.count + 1, 0, heads)
        batch_heads = self.count * heads
        head_bytes = streamed * (problem.head_size + problem.value_size) * self.itemsize
        l2_group = min(self.chip.cache // 3 // max(head_bytes, 1), batch_heads)
        bias = self.params.strides.bias
        by_head = int(bias is not None and bias.head != 0 and not any(bias.batch))
        return Grid(heads, batch_heads, cdiv(rows, size), by_head, max(l2_group, 1))

    def list_rows(self, size: int) -> int:
        """The rows of a KV head under `key_indices`, where each list has whole tiles of `size`."""
        problem, heads = self.problem, max(self.problem.heads_per_list, 1)
        return problem.q_len * (problem.group // heads) * cdiv(heads, size) * size

    def slabs(self, size: int) -> int:
        return cdiv(size, self.config.slab) if self.config.slab else 1

    def tiles(self, kernel: tiles.Kernel) -> Tiles:
        chosen = tiles.choose(kernel, self.chip, self.width, self.itemsize)
        if self.listed is not None and kernel == "dkv":  # a use meets only the keys of its block
            block = next_power_of_2(self.problem.options.key_block)
            keys = min(max(block, tiles.SMALLEST), chosen.keys)
            chosen = chosen._replace(keys=keys, warps=chosen.warps if keys >= 64 else 4)
        elif self.listed is not None or kernel in ("decode", "quantised"):
            queries = max(next_power_of_2(self.rows), tiles.SMALLEST)
            widest = next_power_of_2(max(self.width, 64))
            warps = min(max(chosen.warps, queries * widest // 2048, queries // 16), 8)
            chosen = chosen._replace(queries=queries, warps=warps)
        if (rules := self.problem.options.rules) is not None and not self.chip.interpreted:
            chosen = tiles.for_rules(kernel, chosen, gathers(rules))
        head, value = self.problem.head_size, self.problem.value_size
        uneven = head & (head - 1) or value & (value - 1)
        capability = self.chip.capability
        if self.itemsize == 4 and (
            (uneven and capability >= 90) or (head != value and capability == 90)
        ):
            # From 64 rows on, ptxas 12.8 may miscompile products of two widths; see `assembler`.
            return tiles.SMALL._replace(queries=min(chosen.queries, tiles.SMALL.queries))
        return chosen

    def _strides(self, sources: Sources) -> Sources:
        strides = dict(_ABSENT)
        for name in self._by_role:
            strides[name] = self.strides(name, getattr(sources, name), name in self.aligned)
        if sources.block_table is not None:
            strides["block_table"] = Strides((0,), 0, *map(Long, sources.block_table.stride()))
        return Sources._make(strides.values())

    def _result_rows(self, shape: tuple[int, ...]) -> Strides:
        steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        batch, head, row, _ = self.problem.strides("lse", shape, steps)
        return Strides(tuple(map(Long, batch or (0,))), Long(head), Long(row), 0)


def as_argument(strides: Strides) -> Strides:
    """Each in 64 bits, with at least one batch axis."""
    return Strides(tuple(map(Long, strides.batch or (0,))), *map(Long, strides[1:]))


def _typical_rows(problem: Problem, count: int) -> int:
    """The query rows of a sequence that share a KV head or a list. A pack's may be unknown."""
    if "key_indices" in problem.specs:
        return min(problem.heads_per_list, tiles.DECODE_ROWS)
    if not problem.packed:
        return problem.group * problem.q_len
    mean, rest = divmod(problem.q_len, max(count, 1))
    rows = problem.group * (mean + bool(rest))
    return max(rows, tiles.DECODE_ROWS) if rest and problem.q_len - count >= PROMPT else rows
