"""Checks that all ranks make the same call, before any transfer that could hang."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from tilewise.arrays.torch.watchers import transformed

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass
class CallSummary:
    """What a rank tells the others about its call."""

    shared: dict[str, Any] = field(default_factory=dict)  # must be the same on every rank
    lengths: tuple[int, int] = (0, 0)  # may differ between ranks
    all_lengths: list[list[int]] = field(default_factory=list)  # both lengths of every rank


@contextmanager
def agreement(group: Any) -> Iterator[CallSummary]:
    """Raise on every rank if the body raises on one, or if the `shared` entries differ.

    When all is well it costs one all-gather of three integers.
    """
    if transformed():
        raise NotImplementedError(
            "tilewise.distributed does not work under torch.func, vmap or forward-mode autodiff"
        )
    ranks, _ = size_and_rank(group)
    summary, failure = CallSummary(), None
    try:
        yield summary
    except Exception as error:
        failure = error
    described = {name: repr(value) for name, value in summary.shared.items()}
    digest = int.from_bytes(hashlib.sha256(repr(described).encode()).digest()[:7])

    message = torch.tensor(
        [-1 if failure else digest, *summary.lengths], device=_host_or_gpu(group)
    )
    digests, *summary.all_lengths = torch.stack(gather(message, group), dim=1).tolist()
    if failure is None and len(set(digests)) == 1:
        return

    reports: list[Any] = [None] * ranks
    dist.all_gather_object(reports, f"{failure}" if failure else described, group)
    if failure:
        raise failure
    raise ValueError(_explain(reports))


@contextmanager
def shared_faults(fallible: bool, group: Any) -> Iterator[list[IndexError]]:
    """Collects a rule's errors in a list. If any rank has one at the end, every rank raises it.

    A rank that raised at once would leave the others waiting for its keys.
    """
    faults: list[IndexError] = []
    yield faults
    if fallible:
        flags = gather(torch.tensor([len(faults)], device=_host_or_gpu(group)), group)
        if torch.cat(flags).any():
            by_rank: list[Any] = [None] * len(flags)
            dist.all_gather_object(by_rank, faults[:1], group)
            raise next(error for errors in by_rank for error in errors)


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Applies `torch.compiler.disable` only once a compiler runs, as loading it takes seconds."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-untyped-call, no-any-return]
        return function(*args, **kwargs)

    return wrapper


def size_and_rank(group: Any) -> tuple[int, int]:
    """The number of ranks in `group`, and this one's."""
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("this process is not a member of group")
    return dist.get_world_size(group), rank


def gather(x: torch.Tensor, group: Any) -> list[torch.Tensor]:
    """Every rank's `x`, which has the same shape on each."""
    x = x.contiguous()
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group)
    return parts


def _host_or_gpu(group: Any) -> str:
    return "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"


def _explain(reports: list[Any]) -> str:
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            return f"rank {rank} refused its arguments: {report}"
    first = reports[0]
    rank, other = next((rank, x) for rank, x in enumerate(reports) if x != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return (
        f"the ranks must agree on {name}, "
        f"but rank 0 has {first.get(name)} and rank {rank} has {other.get(name)}"
    )
