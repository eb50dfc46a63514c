"""From transformers' description of a mask to tilewise's windows, ranges and offsets."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import masking_utils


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

    def without_vmap(self) -> Self:
        """The same mask by a rule that broadcasts. One that is not known to is evaluated now."""
        if _recognise(self.mask_function) is not None:
            return self._replace(use_vmap=False)
        visible = self.evaluate(masking_utils.sdpa_mask)
        return self._replace(mask_function=lambda *_: visible, attention_mask=None, use_vmap=False)


class Structure(NamedTuple):
    options: dict[str, Any]  # of `tilewise.attention`
    cu_seqlens: Any = None  # if sequences are packed: their offsets in the rows of the whole batch


def structure_of(request: Request) -> Structure:
    """Reads the padding on the host, once for all the layers that share the mask."""
    pattern = _recognise(request.mask_function)
    if pattern is None:
        return Structure({"mask": request.evaluate(masking_utils.sdpa_mask)})
    left, right, sequence_ids = pattern
    options: dict[str, Any] = {}
    shift = int(request.q_offset) - int(request.kv_offset)  # the key that the first query is on
    if left is not None or right is not None:
        options = {"causal": True} if (left, right) == (None, 0) else {"window": (left, right)}
        if shift != request.kv_length - request.q_length:
            options["q_offset"] = shift
    if request.attention_mask is not None:
        options |= _padding(request, request.attention_mask, shift)
    if sequence_ids is None:
        return Structure(options)
    ids = sequence_ids.expand(request.batch_size, -1).numpy(force=True)
    starts = np.flatnonzero(np.diff(ids, prepend=ids[:, :1] - 1))
    return Structure(options, np.append(starts, ids.size))


def _recognise(function: Callable[..., Any]) -> tuple[Any, Any, Tensor | None] | None:
    """The window's two sides and the packed sequences' ids; None if any rule is unknown."""
    lefts, rights, sequence_ids, restarts = [], [], None, False
    for name, captured in _rules(function):
        match name:
            case "bidirectional_mask_function":
                pass
            case "causal_mask_function":
                rights.append(0)
            case "sliding_window_overlay" if captured["sliding_window"] > 0:
                lefts.append(captured["sliding_window"] - 1)
            case "sliding_window_bidirectional_overlay" if captured["sliding_window"] >= 0:
                lefts.append(captured["sliding_window"])
                rights.append(captured["sliding_window"])
            case "packed_sequence_mask_function" if sequence_ids is None:
                sequence_ids = captured["packed_sequence_mask"]
                if (sequence_ids.diff() < 0).any():  # then a sequence may not be one run of rows
                    return None
            case "remap_positions_for_packed_sequence":
                restarts = True  # which moves no window, as long as sequences are kept apart
            case _:
                return None
    if restarts and sequence_ids is None:
        return None
    return min(lefts, default=None), min(rights, default=None), sequence_ids


def _rules(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rules that a key must all pass: the name of each, and what its closure captured."""
    if getattr(function, "__globals__", None) is not vars(masking_utils):
        yield "", {}
        return
    name = function.__code__.co_qualname.partition(".")[0]
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    captured = dict(zip(function.__code__.co_freevars, values, strict=True))
    if name == "and_masks":
        for part in captured["mask_functions"]:
            yield from _rules(part)
        return
    yield name, captured
    if name == "remap_positions_for_packed_sequence":
        yield from _rules(captured["mask_function"])


def _padding(request: Request, attention_mask: Tensor, shift: int) -> dict[str, Any]:
    first = int(request.kv_offset)
    known = attention_mask.numpy(force=True)[:, first : first + request.kv_length]
    real = np.zeros((len(known), request.kv_length), bool)  # a static cache has more slots
    real[:, : known.shape[1]] = known
    if real.all():
        return {}
    count, start = real.sum(1), real.argmax(1)
    stop = np.where(count > 0, request.kv_length - real[:, ::-1].argmax(1), 0)
    options: dict[str, Any] = {"k_range": (_bound(start), _bound(stop))}
    if (count < stop - start).any():  # padding between tokens
        options["mask"] = torch.from_numpy(real[:, None, None]).to(request.device)
    if request.unpadded:
        options["q_range"] = _bound(start - shift), _bound(stop - shift)
    return options


def _bound(each: NDArray[Any]) -> Any:
    """An int if the whole batch agrees, since a call with ints finds its plan sooner."""
    return int(each[0]) if (each == each[0]).all() else each
