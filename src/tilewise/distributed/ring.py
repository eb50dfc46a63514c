"""Ring attention, forward and backward.

At step s a rank works on the keys of the rank s places before it. Those keys are sent in one or
more parts, called parcels, and the next parcel arrives while a rank works on the last. Keys come
straight from their owner, not through the ranks between. That moves no more bytes, and lets the
owner send only the rows that the receiver's queries see.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise.arrays.torch.autograd import for_backward
from tilewise.arrays.torch.watchers import eager_when_reached, opaque
from tilewise.distributed import shards
from tilewise.distributed.agreement import shared_faults, size_and_rank
from tilewise.distributed.partial import Heads, Local, Partial, map_upstream
from tilewise.distributed.schedule import Block, Pattern, Piece
from tilewise.problem.call import Arrays, Call, Options, present

# A step is split so that its buffers are small compared with a shard. Splitting by KV heads costs
# nothing, so it comes first. Splitting into parcels of keys means that results have to be merged.
MAX_HEAD_GROUPS = 8
MAX_PARCELS = 4  # over all groups
MIN_PAIRS = {"cpu": 2**22, "cuda": 2**29}  # in a kernel call: a few milliseconds of work
MIN_PARCEL = 1024  # keys; with fewer, merging the results takes a noticeable time


class Exchange:
    """Blocks on their way to one rank, and others on their way from another."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._received: list[Arrays] = []
        self._operations: list[dist.P2POp] = []  # they keep alive what is being sent
        self._requests: list[Any] = []

    def start(self, to: int, sent: list[Arrays], source: int, received: list[Arrays]) -> None:
        self._received = received
        self._operations = [
            dist.P2POp(operation, x.contiguous(), group=self._group, group_peer=peer)
            for operation, peer, blocks in ((dist.irecv, source, received), (dist.isend, to, sent))
            for block in blocks
            for x in block.values()
            if x.numel()
        ]
        self._requests = dist.batch_isend_irecv(self._operations) if self._operations else []

    def wait(self) -> list[Arrays]:
        for request in self._requests:
            request.wait()
        received = self._received
        self._received, self._operations, self._requests = [], [], []
        return received


class Turn(NamedTuple):
    """A rank borrows a parcel of keys from one rank, and lends a parcel to another."""

    lender: int
    borrowed: list[Block]
    borrower: int
    lent: list[Block]


class Ring:
    def __init__(self, group: Any, pattern: Pattern, local: Local) -> None:
        self._group = group
        ranks, rank = size_and_rank(group)
        self._head_groups, parcels = _cuts(pattern, ranks, local)
        self._starts = pattern.without_keys(shards.chunks(pattern.q_len, ranks, rank))
        self._turns = [Turn(rank, pattern.between(ranks, rank, rank)[0], rank, [])]
        # Empty turns are kept, so that all ranks start their transfers in the same order.
        for step in range(1, ranks):
            before, after = (rank - step) % ranks, (rank + step) % ranks
            borrowed = pattern.between(ranks, rank, before, parcels)
            lent = pattern.between(ranks, after, rank, parcels)
            pairs = zip(borrowed, lent, strict=True)
            self._turns += [Turn(before, x, after, y) for x, y in pairs]

    def forward(self, local: Local) -> Partial:
        k, v, sinks = local.inputs["k"], local.inputs["v"], local.inputs.get("sinks")
        starts = [local.forward(piece, k, v, sinks) for piece in self._starts]
        total = Partial(*(torch.cat(halves, local.axis) for halves in zip(*starts, strict=True)))
        del starts
        with shared_faults(local.fallible, self._group) as faults:
            for heads in self._head_groups:
                part, sums = local.part(heads), Partial(*(local.heads(x, heads) for x in total))
                for turn, parcel in self._circulate(part):
                    for block, arrays in zip(turn.borrowed, parcel, strict=True):
                        for piece in block.pieces:
                            part.accumulate(sums, piece, arrays["k"], arrays["v"], faults)
        return total

    def backward(self, local: Local, upstream: Arrays, wanted: Sequence[str]) -> Arrays:
        """The unrounded gradients."""
        k, v, wide = local.inputs["k"], local.inputs["v"], upstream["row_max"].dtype
        totals = {name: _zeros(local.inputs[name], wide) for name in wanted}
        if "sinks" in wanted:
            for piece in self._starts:
                totals["sinks"] += local.backward(piece, k, v, upstream, ["sinks"])["sinks"]
        if rest := {name: x for name, x in totals.items() if name != "sinks"}:
            for heads in self._head_groups:
                part_upstream = map_upstream(upstream, functools.partial(local.heads, heads=heads))
                self._add_gradients(local.part(heads), part_upstream, local.each(rest, heads))
        return totals

    def _add_gradients(self, local: Local, upstream: Arrays, totals: Arrays) -> None:
        """The gradients of a parcel go back to its owner during the next turn."""
        own, wide = (
            {name: totals[name] for name in "kv" if name in totals},
            upstream["row_max"].dtype,
        )
        lent: list[Block] = []
        returning = Exchange(self._group)
        for turn, parcel in self._circulate(local):
            shares = []
            for block, arrays in zip(turn.borrowed, parcel, strict=True):
                if turn is self._turns[0]:
                    share = _block_of(local, own, block)
                else:
                    shares.append(share := {name: _zeros(arrays[name], wide) for name in own})
                for piece in block.pieces:
                    gradients = local.backward(piece, arrays["k"], arrays["v"], upstream, totals)
                    _add(local, totals | share, piece, gradients)
                    del gradients
            _collect(local, own, lent, returning.wait())
            lent = turn.lent
            returning.start(turn.lender, shares, turn.borrower, _receive_buffers(local, own, lent))
        _collect(local, own, lent, returning.wait())

    def _circulate(self, local: Local) -> Iterator[tuple[Turn, list[Arrays]]]:
        """Yields each turn with its parcel, and receives the next while the caller works."""
        own = {"k": local.inputs["k"], "v": local.inputs["v"]}
        parcel = [_block_of(local, own, block) for block in self._turns[0].borrowed]
        coming = Exchange(self._group)
        for turn, following in itertools.pairwise(self._turns):
            sent = [_block_of(local, own, block) for block in following.lent]
            buffers = _receive_buffers(local, own, following.borrowed)
            coming.start(following.borrower, sent, following.lender, buffers)
            yield turn, parcel
            parcel.clear()  # frees it before the next is allocated
            parcel = coming.wait()
        yield self._turns[-1], parcel


class RingAttention(torch.autograd.Function):
    """Saves only the rank's own tensors; the backward pass fetches the others' keys again."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, options: Options, names: list[str], *inputs: Tensor) -> Any:
        """Returns out, lse and the largest score."""
        saved = dict(zip(names, inputs, strict=True))
        outputs = ring.forward(Local(options, saved)).finish()
        if any(ctx.needs_input_grad):
            saved, _ = for_backward(Call(options, saved, {}))
        ctx.ring, ctx.options, ctx.names = ring, options, names
        ctx.save_for_backward(
            outputs["row_max"], outputs["row_sum"], outputs["out"], *saved.values()
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(outputs["max"])
        return outputs["out"].to(inputs[0].dtype), outputs["lse"], outputs["max"]

    @staticmethod
    @eager_when_reached
    def backward(ctx: Any, d_out: Any, d_lse: Any, _: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "tilewise.distributed has no second derivative, so create_graph must be False"
            )
        row_max, row_sum, unrounded, *arrays = ctx.saved_tensors
        inputs = dict(zip(ctx.names, arrays, strict=True))
        if d_out is None:
            d_out = inputs["q"].new_zeros(()).expand(unrounded.shape)
        d_out, d_lse = (x.clone() if opaque([x]) else x for x in (d_out, d_lse))
        needed = zip(ctx.names, ctx.needs_input_grad[3:], strict=True)
        totals = ctx.ring.backward(
            Local(ctx.options, inputs),
            present(
                row_max=row_max, row_sum=row_sum, unrounded=unrounded, d_out=d_out, d_lse=d_lse
            ),
            [name for name, need in needed if need],
        )
        return None, None, None, *map(totals.get, ctx.names)  # autograd rounds them


def _cuts(pattern: Pattern, ranks: int, local: Local) -> tuple[list[Heads], int]:
    """The groups of heads and the number of parcels in a step, the same on every rank."""
    q, kv_heads = local.inputs["q"], local.inputs["k"].shape[local.head_axis]
    keys = min(pattern.k_len // (2 * ranks), pattern.left + pattern.right)
    queries = pattern.q_len // (2 * ranks) * math.prod(q.shape[:-3]) * q.shape[local.head_axis]
    cuts = max(1, queries * keys // MIN_PAIRS[q.device.type])
    # A dropout pattern depends on a head's number within the call, and so may a rule.
    whole = local.options.dropout or local.options.rules
    groups = 1 if whole else min(cuts, kv_heads, MAX_HEAD_GROUPS)
    bounds = [kv_heads * i // groups for i in range(groups + 1)]
    head_groups = [Heads(*pair, kv_heads) for pair in itertools.pairwise(bounds)]
    return head_groups, max(1, min(min(cuts, MAX_PARCELS) // groups, keys // MIN_PARCEL))


def _block_of(local: Local, arrays: Arrays, block: Block) -> Arrays:
    return {name: local.rows(x, block.keys) for name, x in arrays.items()}


def _receive_buffers(local: Local, likes: Arrays, blocks: list[Block]) -> list[Arrays]:
    """Empty arrays for `blocks`, which differ from `likes` only in their length."""

    def empty(like: Tensor, rows: int) -> Tensor:
        return like.new_empty(*like.shape[: local.axis], rows, *like.shape[local.axis + 1 :])

    return [{name: empty(x, len(b.keys.positions)) for name, x in likes.items()} for b in blocks]


def _collect(local: Local, totals: Arrays, lent: list[Block], returned: list[Arrays]) -> None:
    for block, shares in zip(lent, returned, strict=True):
        for name, total in _block_of(local, totals, block).items():
            total.add_(shares[name])


def _add(local: Local, totals: Arrays, piece: Piece, gradients: Arrays) -> None:
    rows = {"q": piece.queries, "k": piece.keys, "v": piece.keys}
    for name, gradient in gradients.items():
        (local.rows(totals[name], rows[name]) if name in rows else totals[name]).add_(gradient)


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_zeros(like.shape, dtype=dtype)
