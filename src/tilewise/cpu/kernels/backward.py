"""The backward kernel: one sweep of five products over the tiles that the forward pass visits."""

from functools import partial

from tilewise.cpu.kernels import sweep, turns
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.gradients import KeyGradient, QueryGradient, write_row_gradients
from tilewise.cpu.kernels.pack import PackedKeys
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.prefetch import ChunkPrefetcher
from tilewise.cpu.kernels.scores import TileScores
from tilewise.cpu.kernels.softmax_gradient import SoftmaxGradient
from tilewise.cpu.kernels.task import Task, Worker
from tilewise.cpu.simd.control import when


def backward(worker: Worker) -> None:
    for task in worker.tasks():
        _differentiate(task)
        turns.finish(task)


def _differentiate(task: Task) -> None:
    structure, panel = task.structure, Panel(task)
    size, largest = structure.backward_chunk, structure.backward_tile
    keys = PackedKeys(panel, "k", size, along=True, across=structure.has("d_q"))
    values = PackedKeys(panel, "v", size, along=True)
    scores = TileScores(panel, largest)
    softmax = SoftmaxGradient(scores, largest)
    dropout = Dropout(panel, size)
    prefetcher = ChunkPrefetcher(panel, size, ("q", "d_out", "unrounded"), ("d_q",))
    d_q = QueryGradient(panel) if structure.has("d_q") else None
    key_gradients = [
        (KeyGradient(panel, name, partial(softmax.live_row, rows)), factors)
        for name, rows, factors in (("v", "d_out", softmax.weights), ("k", "q", softmax.d_products))
        if structure.has(f"d_{name}")
    ]

    for chunk in sweep.chunks(panel, size):
        turn = turns.Turn(task, chunk)
        writes = chunk.keys.some | turn.first | turn.last
        with when(writes):
            for gradient, _ in key_gradients:
                gradient.clear(chunk)
        turn.await_bias()
        with when(chunk.keys.some):
            keys.pack(chunk)
            if softmax.needs_values:
                values.pack(chunk)
            dropout.enter(chunk)
            prefetcher.plan(chunk)
            for tile in sweep.tiles(panel, chunk, largest):
                scores.multiply(keys.along(tile), tile, prefetcher.queue)
                if softmax.needs_values:
                    softmax.multiply(values.along(tile), tile, prefetcher.queue)
                softmax.update(dropout, tile)
                for gradient, factors in key_gradients:
                    gradient.add(factors, tile)
                if d_q is not None:
                    d_q.add(keys, softmax.d_products_across, tile)
        turn.await_keys()
        with when(writes):
            for gradient, _ in key_gradients:
                gradient.commit(chunk, turn)
        turn.end()
    write_row_gradients(panel, d_q, softmax.d_slope)
