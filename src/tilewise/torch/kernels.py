"""Registers kernels in torch's dispatcher, and removes them again without a trace."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

import tilewise

# A thread may have been dispatched to a kernel and still be waiting for the GIL when another thread
# removes that kernel. So a removed kernel is kept alive for much longer than such a wait.
_GRACE_SECONDS = 60
_retired: deque[tuple[float, list[Any]]] = deque()


class Kernel(NamedTuple):
    operator: Any
    keys: Sequence[str]
    function: Callable[..., Any]
    with_keyset: bool = False


@contextmanager
def registered(kernels: Sequence[Kernel]) -> Iterator[None]:
    """Keep `kernels` in the dispatcher, for all threads."""
    library, handles = torch.library.Library("aten", "IMPL"), []  # type: ignore[no-untyped-call]
    try:
        for operator, keys, function, with_keyset in kernels:
            for key in keys:
                library.impl(operator, function, key, with_keyset=with_keyset)  # type: ignore[no-untyped-call]
                handles.append(torch.library.get_kernel(operator, key))
        _clear_dispatch_caches(kernels)
        with _own_compiler_cache():
            yield
    finally:
        now = time.monotonic()
        while _retired and _retired[0][0] < now - _GRACE_SECONDS:
            _retired.popleft()
        _retired.append((now, handles))
        del library  # which ends its registrations
        _clear_dispatch_caches(kernels)


def between_compilations() -> AbstractContextManager[Any]:
    """Wait for `torch.compile` in other threads, which picks a cache key before it traces."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", nullcontext())


def _clear_dispatch_caches(kernels: Sequence[Kernel]) -> None:
    """The compiler's dispatcher caches the kernel that it found for each operator."""
    for kernel in kernels:
        kernel.operator._dispatch_cache.clear()


@contextmanager
def _own_compiler_cache() -> Iterator[None]:
    """Tag the cached graphs that use tilewise, so that unpatched programs do not load them.

    Assigning to `cache_key_tag` would reach only this thread, so its value is forced.
    """
    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]
    before = entry.env_value_force
    entry.env_value_force = f"{config.cache_key_tag}+tilewise-{tilewise.__version__}"
    try:
        yield
    finally:
        entry.env_value_force = before
