"""Turns transformers' description of a mask into tilewise's windows, ranges and rules."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from tilewise.arrays.torch.watchers import eager_when_reached, known
from tilewise.rules.trace import Traced, trace
from tilewise.transformers.pattern import Pattern, pattern_of


class Request(NamedTuple):
    """What a model asks of a mask, under transformers' names."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor
    kv_offset: int
    mask_function: Callable[..., Any]  # (batch, head, query, key) -> visible, by absolute position
    attention_mask: Tensor | None  # (B, positions); False at padding
    use_vmap: bool
    device: Any
    unpadded: bool  # whether the queries at padded positions may be skipped

    def evaluate(self, builder: Callable[..., Any], **options: Any) -> Tensor:
        """The mask as one of transformers' own builders makes it."""
        mask: Tensor = builder(**self._asdict(), **options, allow_is_causal_skip=False)
        return mask

    def as_padding(self) -> Self:
        """For a single query: the same mask, written as padding that hides some keys."""
        row = self.evaluate(sdpa_mask)[:, 0, 0]
        sizes = self.batch_size, 1, self.kv_length, 0, 0
        return type(self)(*sizes, bidirectional_mask_function, row, False, self.device, False)


class Structure(NamedTuple):
    options: dict[str, Any]  # of `tilewise.attention`
    cu_seqlens: Tensor | None = None  # the offsets of packed sequences in the whole batch's rows


@eager_when_reached
def structure_of(request: Request) -> Structure:
    """The mask as options. Outside `torch.compile` this reads the padding's values."""
    if isinstance(request.q_offset, Tensor) and not is_dynamo_compiling():
        request = request._replace(q_offset=int(request.q_offset))
    if request.mask_function is causal_mask_function:
        structure = Structure(_band(request, None, 0))
    elif request.mask_function is bidirectional_mask_function:
        structure = Structure({})
    else:
        rule = for_every_head(request.mask_function)
        try:
            traced = trace(rule, None, torch.empty(0, device=request.device))
        except (TypeError, ValueError, AttributeError):  # it uses something that a rule cannot
            return Structure({"mask": request.evaluate(sdpa_mask)})
        structure = _lower(request, rule, traced)
    if request.attention_mask is None:
        return structure
    return Structure(
        structure.options | _padding(request, request.attention_mask), structure.cu_seqlens
    )


def for_every_head(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers evaluates a mask for head 0, and gives it to all."""
    return lambda b, h, q_idx, kv_idx: function(b, h - h, q_idx, kv_idx)


def _lower(request: Request, rule: Callable[..., Any], traced: Traced) -> Structure:
    """The traced rule as options, with a `mask_mod` only if they cannot say all of it."""
    if traced.rules is None:
        return Structure({})
    pattern, numbers = pattern_of(traced.rules.text), traced.numbers
    as_rule = {"mask_mod": rule, "q_offset": request.q_offset, "k_offset": request.kv_offset}
    cu_seqlens = None
    if pattern.sequences is not None:
        cu_seqlens = _packed_offsets(request, pattern, traced.arrays)
        if cu_seqlens is None:
            return Structure(as_rule)

    rights = [numbers[place] for place in pattern.around]
    lefts = rights + [numbers[place] - 1 for place in pattern.behind]
    if any(x < 0 for x in lefts) or any(numbers[place] > 0 for place in pattern.first):
        return Structure(as_rule)
    right = 0 if pattern.causal else min(rights) if rights else None
    band = _band(request, min(lefts) if lefts else None, right)
    complete = pattern.complete and not pattern.chunks
    return Structure(band, cu_seqlens) if complete else Structure(band | as_rule)


def _band(request: Request, left: Any, right: Any) -> dict[str, Any]:
    if left is None and right is None:
        return {}
    band: dict[str, Any] = {"window": (left, right)}
    if left is None and right == 0:
        band = {"causal": True}
    shift = request.q_offset - request.kv_offset  # the key that the first query is on
    if isinstance(shift, Tensor) or not known(shift == request.kv_length - request.q_length):
        band["q_offset"] = shift
    elif left is None and known(request.q_length == 1):  # the query is on the last key
        return {}
    return band


def _packed_offsets(request: Request, pattern: Pattern, arrays: Any) -> Tensor | None:
    """The offsets, if each sequence is one run of rows whose positions count up. Else None."""
    shape = request.batch_size, request.q_length
    if is_dynamo_compiling() or (request.q_offset, request.kv_offset) != (0, 0):
        return None
    if request.kv_length != request.q_length or any(x.shape != shape for x in arrays):
        return None
    ids = arrays[pattern.sequences].to("cpu", torch.int64, copy=True).numpy()
    steps = np.diff(ids, prepend=ids[:, :1] - 1)
    if (steps < 0).any():
        return None
    if pattern.positions is not None:
        positions = arrays[pattern.positions].to("cpu", torch.int64, copy=True).numpy()
        if (positions < 0).any() or (np.diff(positions)[steps[:, 1:] == 0] != 1).any():
            return None
    return torch.from_numpy(np.append(np.flatnonzero(steps), ids.size))


def _padding(request: Request, padding: Tensor) -> dict[str, Any]:
    first, count = request.kv_offset, request.kv_length
    if is_dynamo_compiling():
        return {"mask": _row_of_mask(padding, first, count)}
    # Searching bytes is several times faster than NumPy for the small batch of a decoding step.
    real = np.from_dlpack(padding.cpu()).astype(bool, copy=False)
    rows = [row.tobytes() for row in real[:, first : first + count]]
    tokens = sum([row.count(1) for row in rows])
    if tokens == len(rows) * count:
        return {}
    starts, stops = [max(row.find(1), 0) for row in rows], [row.rfind(1) + 1 for row in rows]
    options: dict[str, Any] = {"k_range": (_bound(starts), _bound(stops))}
    if tokens < sum(stops) - sum(starts):  # padding between tokens
        options["mask"] = _row_of_mask(padding, first, count).to(request.device)
    if request.unpadded:
        shift = request.q_offset - first
        options["q_range"] = _bound(starts) - shift, _bound(stops) - shift
    return options


def _row_of_mask(padding: Tensor, first: int, count: int) -> Tensor:
    whole: Any = prepare_padding_mask(padding, count, first)  # a static cache has more slots
    row: Tensor = whole[:, None, None, first : first + count]
    return row.to(torch.bool, copy=True)  # a checkpointed layer reads it again, much later


def _bound(each: list[int]) -> Any:
    """An int if the whole batch agrees, which a call takes faster than an array."""
    return each[0] if min(each) == max(each) else np.array(each)
