"""How many threads a call uses, and where they come from."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewise.problem.call import within

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 1024
OPENMP_HANDOVER_COST = 75_000  # its workers are spinning
POOL_HANDOVER_COST = 500_000  # Python's have to be woken
STATUS = Path("/proc/self/stat")
FORKED_WITHOUT_EXEC = 0x40
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # "quota period" or "max period"
CPU_QUOTA_V1 = [Path(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]

_GOMP_PARALLEL = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_uint] * 2)

_chosen: int | None = None
_importer = os.getpid()


def set_num_threads(n: int | None) -> None:
    """Run CPU calls on up to `n` threads. None restores the default.

    >>> set_num_threads(1)
    >>> get_num_threads()
    1
    >>> set_num_threads(None)
    """
    global _chosen
    _chosen = None if n is None else within("n", n, 1, MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU call uses.

    The default is torch's setting when torch is loaded, else `OMP_NUM_THREADS`, else the cores that
    the process may use.

    >>> get_num_threads() >= 1
    True
    """
    return current_team().size


class Team(NamedTuple):
    """The threads that a call may use."""

    size: int
    handover_cost: int  # the work, in FMA instructions, that repays bringing in another of them
    openmp_entry: int = 0  # see `openmp.find_entry`; 0 for Python's own threads
    # Asked for fewer than its whole team, OpenMP would end the others and start them again later.
    openmp_threads: int = 0

    def run(self, function: Any, argument: int, threads: int) -> None:
        """Call the native `function(argument)` on this thread and on others, `threads` in all.

        It may run on more, or on fewer if the system has none to give. No thread is still in the
        function when this returns or raises.
        """
        if threads == 1:
            function(argument)
        elif self.openmp_entry:
            _GOMP_PARALLEL(self.openmp_entry)(function, argument, self.openmp_threads, 0)
        else:
            _run_on_pool(self.size, function, argument, threads)


def current_team() -> Team:
    # A torch that another thread is still importing may not have this function yet.
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return _team(_chosen, None if torch_threads is None else torch_threads())


@functools.cache
def _team(chosen: int | None, torch_threads: int | None) -> Team:
    """torch's OpenMP workers spin after each operation, and would fight another pool for the cores.

    So work on that very team, if it is large enough. A forked child has lost the team's threads.
    """
    size = chosen or torch_threads or _default_threads()
    if torch_threads and size <= torch_threads and not _forked():
        from tilewise.cpu import openmp  # here, since this import loads LLVM

        if entry := openmp.find_entry():
            return Team(size, OPENMP_HANDOVER_COST, entry, torch_threads)
    return Team(size, POOL_HANDOVER_COST)


def _run_on_pool(size: int, function: Any, argument: int, threads: int) -> None:
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can be started, as during shutdown
            for _ in range(threads - 1):
                helpers.append(_pool(size - 1).submit(function, argument))
        function(argument)
    finally:
        _wait(helpers)


def _wait(helpers: list[Any]) -> None:
    """Wait even through Ctrl-C, since the helpers write to memory that the caller will free."""
    try:
        for helper in helpers:
            if not helper.cancel():
                helper.exception()
    except BaseException:
        _wait(helpers)
        raise


@functools.cache
def yield_function() -> int:
    """The address of the system's function that lets another thread run on this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _forked() -> bool:
    """Linux also tells of a fork from before this module was imported."""
    told = sys.platform == "linux" and STATUS.exists()  # under Wine, it tells of another process
    flags = int(STATUS.read_bytes().rpartition(b")")[2].split()[6]) if told else 0
    return os.getpid() != _importer or bool(flags & FORKED_WITHOUT_EXEC)


@functools.lru_cache(maxsize=1)
def _pool(size: int) -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(size, 1), "tilewise")


def _default_threads() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), MAX_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = " ".join(path.read_text() for path in [CPU_QUOTA, *CPU_QUOTA_V1] if path.exists())
    match quota.split():
        case [share, period, *_] if share.isdecimal():
            return min(cores or 1, math.ceil(int(share) / int(period)))
    return cores or 1


def _after_fork() -> None:
    _team.cache_clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
