"""The forward kernel."""

import functools
import math

from tilewise.cpu.kernels import sweep
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.lookahead import Lookahead
from tilewise.cpu.kernels.matmul import Product
from tilewise.cpu.kernels.outputs import write_outputs
from tilewise.cpu.kernels.pack import Blocks, turn
from tilewise.cpu.kernels.packed import PackedKeys
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.scores import TileScores
from tilewise.cpu.kernels.softmax import OnlineSoftmax
from tilewise.cpu.kernels.task import Task, Worker
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.lanes import bitmask
from tilewise.cpu.simd.values import Value, ceil_div


def forward(worker: Worker) -> None:
    for task in worker.tasks():
        _attend(task)


def _attend(task: Task) -> None:
    structure, panel = task.structure, Panel(task)
    size, value_size = structure.chunk, structure.value_size
    keys = PackedKeys(panel, "k", size, along=True)
    values = PackedKeys(panel, "v", size, across=True)
    scores = TileScores(panel, structure.tile)
    softmax = OnlineSoftmax(panel)
    dropout = Dropout(panel, size)
    out = Blocks(panel, value_size)
    lookahead = Lookahead(panel, size, ("q",), ("out",))

    for chunk in sweep.chunks(panel, size):
        with when(chunk.keys.some):
            keys.pack(chunk)
            values.pack(chunk)
            dropout.enter(chunk)
            lookahead.plan(chunk)
            for tile in sweep.tiles(panel, chunk, structure.tile):
                scores.multiply(keys.along(tile), tile, lookahead.agenda)
                weights = softmax.update(scores, dropout, tile)
                depth, strips = (
                    ceil_div(tile.keys.count, structure.per_word),
                    panel.strip_count(tile.block),
                )
                rescale = softmax.rescale.pointer + tile.block.start
                product = Product(structure, value_size, depth, strips, lookahead.agenda)
                product.add(out[tile.block.start], values.across(tile).T, weights, rescale)

    def fill(strip: Value, partial: Partial) -> None:
        partial.row_max.store(softmax.row_max[strip])
        partial.row_sum.store(softmax.row_sum[strip])
        with when(bitmask(softmax.row_max[strip] != -math.inf) == 0):  # perhaps never written
            out.clear(strip)
        turn(structure, partial.sums, out[strip], value_size, structure.lanes)

    deliver(panel, fill, functools.partial(write_outputs, panel))
