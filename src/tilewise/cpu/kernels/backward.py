"""The backward kernel: one sweep of five products over the tiles that the forward pass visits.

Every step works on dual numbers. So in a call with tangents, the same sweep is the tangent of the
backward pass: it writes the gradients' tangents in their place, from up to twelve products.
"""

from functools import partial

from tilewise.cpu.kernels import ordering, sweep
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.dual_products import DualDotProducts, DualKeys
from tilewise.cpu.kernels.dual_rules import DualRules
from tilewise.cpu.kernels.gradients import KeyGradient, QueryGradient, WeightGradient
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.prefetch import ChunkPrefetcher
from tilewise.cpu.kernels.rule_gradients import RuleGradients
from tilewise.cpu.kernels.saved_softmax import SavedSoftmax
from tilewise.cpu.kernels.softmax_gradient import SoftmaxGradient
from tilewise.cpu.kernels.task import Task, Worker
from tilewise.cpu.simd.control import when


def backward(worker: Worker) -> None:
    for task in worker.tasks():
        _differentiate(task)
        ordering.finish(task)


def _differentiate(task: Task) -> None:
    """A gradient that the call does not want traces no code."""
    structure, panel = task.structure, Panel(task)
    chunk_size, tile_size = structure.backward_chunk, structure.backward_tile
    q = DualDotProducts(panel, "q", tile_size, task.worker.real("scale"))
    k = DualKeys(panel, "k", chunk_size, along=True, across=structure.has("d_q"))
    d_arrays = RuleGradients(panel, chunk_size, tile_size)
    rules = DualRules(panel, chunk_size, tile_size, d_arrays.extras)
    dropout = Dropout(panel, chunk_size)
    saved = SavedSoftmax(panel, rules, dropout)
    softmax = SoftmaxGradient(panel, saved, d_arrays, tile_size)
    needs_d_p = softmax.needs_d_weights or not structure.has("v")
    d_p = WeightGradient(panel, chunk_size, tile_size) if needs_d_p else None
    d_q = QueryGradient(panel)
    d_v = KeyGradient(panel, "v", saved.live_rows("d_out"))
    d_k = KeyGradient(panel, "k", saved.live_rows("q"))
    prefetcher = ChunkPrefetcher(panel, chunk_size, ("q", "d_out", "unrounded"), ("d_q",))

    for chunk in sweep.chunks(rules.mask, partial(ordering.next_turn, task)):
        turn = ordering.Turn(task, chunk)
        d_v.clear(chunk, turn)
        d_k.clear(chunk, turn)
        turn.await_arrays()
        with when(chunk.keys.some):
            k.pack(chunk)
            if d_p:
                d_p.enter(chunk)
            dropout.enter(chunk)
            if structure.has("v"):  # or else the products prefetch dP
                prefetcher.plan(chunk)
            d_arrays.clear(chunk)
            for tile in sweep.tiles(rules.mask, chunk, tile_size):
                queue = (d_p and d_p.prefetch(tile)) or prefetcher.queue
                products = q.multiply(k, tile, rules.prefetch(tile) or queue)  # S = K Q^T
                d_weights = d_p.of_tile(tile, queue) if d_p else None  # dP = V dO^T
                # P = softmax(rules(S)), and dS = P * (dP - delta) taken back through the rules.
                weights, d_products = softmax.differentiate(products, d_weights, tile)
                d_v.accumulate(weights, tile)  # dV += P^T dO
                d_k.accumulate(d_products, tile)  # dK += dS^T Q
                d_q.accumulate(d_products, k, tile)  # dQ += dS K
            d_arrays.commit(chunk)
        turn.await_keys()
        d_v.commit(chunk, turn)
        d_k.commit(chunk, turn)
        turn.end()
    d_arrays.finish()
    d_q.write(d_arrays.d_slope)
