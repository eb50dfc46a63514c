"""Forks, threads, signals and limits. This file imports torch only where a test asks for it."""

import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise
from tests.cpu.fresh import in_fresh_process, status
from tilewise.cpu import threads
from tilewise.cpu.simd import jit
from tilewise.cpu.simd.memory import Pointer, zeros
from tilewise.cpu.simd.targets import TARGETS
from tilewise.cpu.simd.values import I64
from tilewise.reference import dense

X = np.random.default_rng(0).standard_normal((4, 400, 64), np.float32)

either_pool = pytest.mark.parametrize("pool", ["own", "torch"])
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")


def attend(x=X):
    return tilewise.attention(x, x, x, causal=True)


def use(pool):
    if pool == "torch":
        import torch

        torch.set_num_threads(2)
        torch.ones(2**20).exp()  # starts its team
    tilewise.set_num_threads(2)


@either_pool
@in_fresh_process
def test_a_child_forked_after_a_threaded_call_finishes_its_own(pool):
    use(pool)
    expected = attend()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(attend(), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert_array_equal(attend(), expected)


@either_pool
@in_fresh_process
def test_threads_that_make_the_first_call_together_compile_once(pool):
    from llvmlite.binding import ExecutionEngine

    use(pool)
    compiles, finalize = [], ExecutionEngine.finalize_object
    ExecutionEngine.finalize_object = lambda engine: (compiles.append(1), finalize(engine))
    inputs, start = [X[:, : 200 + 30 * i] for i in range(6)], threading.Barrier(6)

    def work(x):
        start.wait()
        return [attend(x) for _ in range(5)]

    with ThreadPoolExecutor(len(inputs)) as callers:
        for x, outs in zip(inputs, callers.map(work, inputs), strict=True):
            assert_allclose(outs[0], dense(x, x, x, causal=True)[0], atol=1e-5)
            assert_array_equal(outs, [attend(x)] * len(outs))
    assert len(compiles) == 5  # the reader, the prologue and its entry, and the two kernels


@in_fresh_process
def test_other_python_threads_run_during_a_call():
    """With no forced switches, this thread gets a turn only when the caller lets go of the GIL."""
    tilewise.set_num_threads(1)
    x = np.tile(X, (1, 24, 1))
    attend(x)
    sys.setswitchinterval(1000)
    caller, turns = threading.Thread(target=attend, args=[x]), 0
    caller.start()
    while caller.is_alive():
        turns += 1
        time.sleep(0.0002)
    assert turns > 20


@linux_only
@either_pool
@in_fresh_process
def test_ctrl_c_stops_a_long_call(pool):
    """Times are processor times, which a busy machine does not stretch."""
    use(pool)
    expected, clock, sent = attend(), time.pthread_getcpuclockid(threading.get_ident()), []

    def interrupt():
        sent.append(time.clock_gettime(clock))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for queries, keys in (2**17, 2**17), (512, 2**26):
        q, k = (np.broadcast_to(X[0, 0], (length, 64)) for length in (queries, keys))
        threading.Timer(0.3, interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            tilewise.attention(q, k, k)
        assert time.clock_gettime(clock) - sent[-1] < 0.2

        time.sleep(0.1)  # an OpenMP team spins for a while before it rests
        before = time.process_time()
        time.sleep(0.1)
        assert time.process_time() - before < 0.02
        assert_array_equal(attend(), expected)


@linux_only
@in_fresh_process
def test_the_default_thread_count_follows_the_affinity_mask():
    os.environ.pop("OMP_NUM_THREADS", None)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert tilewise.get_num_threads() == 1


@pytest.mark.parametrize(
    ("quota", "requested", "expected"),
    [
        ("max 100000", "", 64),
        ("250000 100000", "", 3),
        ("5000 100000", "", 1),
        ("max 100000", "5,2", 5),
        ("200000 100000", "many", 2),
    ],
)
def test_the_default_thread_count_follows_the_quota_and_the_environment(
    monkeypatch, tmp_path, request, quota, requested, expected
):
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    monkeypatch.setattr(threads, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(threads, "CPU_QUOTA_V1", [])
    monkeypatch.setattr(threads, "_chosen", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    threads._team.cache_clear()
    request.addfinalizer(threads._team.cache_clear)
    assert tilewise.get_num_threads() == expected


@in_fresh_process
def test_the_default_thread_count_follows_torch_until_one_is_set():
    import torch

    torch.set_num_threads(3)
    assert tilewise.get_num_threads() == 3
    tilewise.set_num_threads(5)
    assert (tilewise.get_num_threads(), torch.get_num_threads()) == (5, 3)


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_wrong_thread_count_is_refused(n, error):
    with pytest.raises(error, match=r"\bn\b"):
        tilewise.set_num_threads(n)


@in_fresh_process
def test_the_largest_heads_run_on_a_small_stack():
    x = np.random.default_rng(0).standard_normal((2, 100, 1024))
    threading.stack_size(128 * 1024)  # musl's default, and the first call compiles on it
    with ThreadPoolExecutor(1) as caller:
        for q in x, x[:, -1:]:
            out = caller.submit(tilewise.attention, q, x, x, scale=1e-3).result()
            assert_allclose(out, dense(q, x, x, scale=1e-3)[0], atol=1e-12)


@linux_only
@in_fresh_process
def test_an_allocation_that_fails_is_a_memory_error():
    """Under a limit that rises step by step, first the output and then the scratch finds room."""
    use("own")
    attend()  # LLVM aborts when it runs out of memory, so compile first
    x, outcomes = np.broadcast_to(np.ones(64, np.float32), (8, 4096, 64)), []
    unlimited = resource.getrlimit(resource.RLIMIT_AS)
    for room in [*range(2**20, 2**24, 2**19), 2**30]:
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + room, unlimited[1]))
        try:
            outcomes.append(tilewise.attention(x, x, x, causal=True, window=64).min())
        except MemoryError:
            outcomes.append(None)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, unlimited)
    assert outcomes[0] is None
    assert outcomes[-1] is not None
    assert_allclose([x for x in outcomes if x is not None], 1, atol=1e-6)


@pytest.mark.parametrize("queries", [1, 40])
def test_weights_too_small_to_be_normal_are_zero_and_the_callers_mode_is_kept(queries):
    """Arithmetic on subnormal numbers is ten times slower on x86."""
    k, v, bias = np.zeros((4096, 8), "f"), np.ones((4096, 8), "f"), np.full(4096, -90, "f")
    v[0] = bias[0] = 0
    assert not tilewise.attention(k[:queries], k, v, bias=bias).any()
    assert (np.float32(1e-38) / 16).view(np.int32) > 0


@linux_only
def test_a_forked_child_may_be_the_first_to_import_tilewise():
    program = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(2**20).exp()
if os.fork() == 0:
    signal.alarm(60)
    import numpy, tilewise
    x = numpy.ones((4, 400, 64), "float32")
    os._exit(0 if abs(tilewise.attention(x, x, x) - 1).max() < 1e-5 else 1)
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_thread_may_call_after_the_main_one_has_returned():
    program = """
import threading, numpy, tilewise
x = numpy.ones((4, 400, 64), "float32")
tilewise.set_num_threads(2)
def late():
    threading.main_thread().join()
    print(tilewise.attention(x, x, x).mean().round(3))
threading.Thread(target=late).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1.0"


@linux_only
@in_fresh_process
def test_a_small_call_leaves_torchs_team_as_it_is():
    import torch

    torch.set_num_threads(8)
    q, k, seen = torch.ones(1, 12, 1, 64), torch.ones(1, 12, 128, 64), []
    for chosen in None, None, 3, None:
        tilewise.set_num_threads(chosen)
        tilewise.attention(q, k, k)
        torch.ones(2**20).exp()
        seen.append(set(os.listdir("/proc/self/task")))
    assert seen[1:] == seen[:-1]


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_framework_that_is_still_being_imported_is_not_used(name, monkeypatch):
    expected = attend()
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert_array_equal(attend(), expected)
    assert tilewise.attention([[1.0]], [[1.0]], [[2.0]]).tolist() == [[2.0]]


@linux_only
@in_fresh_process
def test_the_process_may_have_any_name():
    with open("/proc/self/comm", "wb") as name:
        name.write("обучение_модели.py".encode())  # the system cuts this within a letter
    use("torch")
    assert_allclose(attend(), dense(X, X, X, causal=True)[0], atol=1e-5)


@linux_only
@in_fresh_process
def test_a_signal_handler_may_fork_and_call_during_a_compile():
    from llvmlite.binding import ExecutionEngine

    finalize, results = ExecutionEngine.finalize_object, []

    def handler(*_):
        if (child := os.fork()) == 0:
            os._exit(0 if np.isfinite(attend()).all() else 1)
        results.append((os.waitpid(child, 0)[1], attend()))

    def interrupted(engine):
        ExecutionEngine.finalize_object = finalize
        signal.raise_signal(signal.SIGUSR1)
        finalize(engine)

    signal.signal(signal.SIGUSR1, handler)
    signal.alarm(120)
    ExecutionEngine.finalize_object = interrupted
    out = attend()
    ((exit_status, nested),) = results
    assert exit_status == 0
    assert_array_equal(nested, out)


@in_fresh_process
def test_every_thread_takes_on_the_callers_denormal_mode():
    import torch

    use("torch")
    q, v = torch.zeros(16, 600, 64), torch.full((16, 600, 64), 1e-38)
    for flush in False, True, False:
        flushes = torch.set_flush_denormal(flush) and flush
        for _ in range(3):
            zeros = tilewise.attention(q, q, v).view(torch.int32) == 0
            assert (zeros == flushes).all()


@linux_only
@in_fresh_process
def test_a_kernel_outlives_the_interpreter_as_it_may_on_a_daemon_thread():
    def read_zeros(null):
        Pointer.at(zeros(8).address + null.address, I64).peek()

    kernel = jit.compile_kernel(read_zeros, TARGETS["portable"])
    ctypes.CDLL(None)["__cxa_atexit"](kernel, None, None)
