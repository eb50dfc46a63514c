"""The real kernels, cross-compiled for each target and system."""

import functools
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tilewise
from tests.cpu.dry import dry_run
from tests.cpu.listing import Listing
from tilewise.arrays import framework
from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.targets import TARGETS
from tilewise.cpu.simd.values import F32, compute
from tilewise.rules import graph
from tilewise.rules.graph import KV_IDX, Q_IDX, SCORE, H
from tilewise.rules.rules import rules_of
from tilewise.rules.trace import Traced

# On Windows, llvmlite has the JIT emit ELF with that system's conventions.
SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-darwin", "windows": "pc-windows-msvc-elf"}
MULTIPLY_ADD = {
    "avx512_bf16": r"vdpbf16ps .*%zmm",
    "avx512": r"vfmadd\d+p[sd] .*%zmm",
    "avx2": r"vfmadd\d+p[sd] .*%ymm",
    "neon": r"fmla v\d+\.(4s|2d)",
}
STACK = re.compile(r"\(%rsp\)|\[sp\b")


def triple(target, system="linux"):
    return f"{'aarch64' if 'neon' in target else 'x86_64'}-{SYSTEMS[system]}"


@functools.cache
def plain(dtype):
    q = np.zeros((1, 2, 64, 128), dtype)
    training = dry_run(tilewise.attention, q, q, q, causal=True, gradients="qkv")
    return training | dry_run(tilewise.attention, q[:, :, :1], q, q)


@functools.cache
def laden(dtype, cache_dtype, size):
    """All five kernels with every feature on, and some arrays strided along their last axis."""
    q, v = np.zeros((1, 2, 64, size), dtype), np.zeros((1, 2, 64, 2 * size), dtype)[..., ::2]
    per_head, per_pair = np.zeros(2, dtype), np.zeros((64, 64), dtype)
    rules = {"softcap": 5.0, "alibi_slopes": per_head, "sinks": per_head}
    gradients = ("q", "k", "v", "bias", "sinks", "alibi_slopes")
    hiding = {"mask": np.ones((64, 64), bool), "bias": per_pair}
    launches = dry_run(
        tilewise.attention, q, q, v, dropout=0.1, gradients=gradients, **rules, **hiding
    )

    k_cache, v_cache = np.zeros((2, 4, 2, 16, size), cache_dtype)
    cached = {"k_new": q[:, :, :1], "v_new": v[:, :, :1], "block_table": [[0, 1, 2, 3]]}
    cached |= {name: x[:1] for name, x in hiding.items()}
    if cache_dtype != dtype:
        cached["k_scale"], cached["v_scale"] = np.ones((2, 4, 2, 16), np.float32)
    arrays = q[:, :, :1], k_cache, v_cache
    return launches | dry_run(tilewise.cached_attention, *arrays, 9, **cached, **rules)


@functools.cache
def listing(kernel, dtype, target):
    return Listing.of_kernel(plain(dtype)[kernel], TARGETS[target], triple(target))


def matching(pattern, lines):
    return [line for line in lines if re.search(pattern, line)]


PRODUCTS = pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("avx512_bf16", ml_dtypes.bfloat16),
        ("avx512", np.float32),
        ("avx2", np.float32),
        ("avx2", np.float64),
        ("neon", np.float32),
        ("neon", np.float64),
    ],
)


@PRODUCTS
@pytest.mark.parametrize(("kernel", "products"), [("forward", 2), ("backward", 5)])
def test_a_full_register_tile_is_mostly_multiply_adds_and_never_spills(
    target, dtype, kernel, products
):
    dense_loops = 0
    for loop in listing(kernel, dtype, target).inner_loops("multiply"):
        useful = len(matching(MULTIPLY_ADD[target], loop))
        assert useful > 0, loop
        if useful >= 24:
            assert not matching(STACK, loop), loop
            dense_loops += len(loop) <= 2.2 * useful
    assert dense_loops >= products


@pytest.mark.parametrize("short", [False, True])
def test_a_register_tile_on_avx2_has_12_sums_or_for_zen_3_only_8(short):
    target = replace(TARGETS["avx2"], short_tiles=short)
    code = Listing.of_kernel(plain(np.float32)["forward"], target, triple("avx2"))
    loops = [matching(MULTIPLY_ADD["avx2"], loop) for loop in code.inner_loops("multiply")]
    assert max(map(len, loops)) == (4 * 8 if short else 2 * 12)  # steps of a trip, and sums


@PRODUCTS
def test_no_narrower_register_tile_spills_either(target, dtype):
    for kernel in "forward", "backward":
        for loop in listing(kernel, dtype, target).inner_loops("multiply"):
            assert not matching(STACK, loop), loop


@PRODUCTS
def test_the_decode_products_stay_in_registers(target, dtype):
    code = listing("decode", dtype, target)
    for function in "multiply_keys", "add_values":
        loops = [x for x in code.inner_loops(function) if matching(MULTIPLY_ADD[target], x)]
        assert len(loops) >= 2  # for a group of rows, and for a single one
        assert not [line for loop in loops for line in matching(STACK, loop)]


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
def test_unrolled_products_over_a_quantised_cache_keep_their_sums_in_registers(dtype):
    q, cache = np.zeros((1, 4, 1, 128), np.float32), np.zeros((1, 1, 16, 128), dtype)
    launches = dry_run(tilewise.cached_attention, q, cache, cache, 16, k_scale=1.0, v_scale=1.0)
    code = Listing.of_kernel(launches["decode"], TARGETS["avx2"], triple("avx2"))
    for function in "multiply_keys", "add_values":
        loops = [x for x in code.inner_loops(function) if matching(MULTIPLY_ADD["avx2"], x)]
        assert len(loops) >= 3  # for groups of four rows, of two and of one
        assert not [line for loop in loops for line in matching("ymm", matching(STACK, loop))]


def test_hiding_a_score_is_no_masked_store():
    """On AMD's CPUs that instruction takes as long as a sixth of the score's two products."""
    loops = list(listing("forward", np.float32, "avx2").inner_loops("apply"))
    assert loops and not [line for loop in loops for line in matching("maskmov", loop)]


@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_neon_multiplies_by_an_element_and_never_duplicates_it(kernel):
    for loop in listing(kernel, np.float32, "neon").inner_loops("multiply"):
        assert not matching("^dup", loop)
        assert 2 * len(matching(r"fmla .*\.s\[\d\]", loop)) >= len(matching("fmla", loop))


@pytest.mark.parametrize(
    ("target", "instruction", "count", "most_instructions"),
    [("amx", "tdpbf16ps", 4, 40), ("neon_bf16", "bfmmla", 24, 55)],
)
def test_a_full_step_of_matrix_instructions_is_short_and_never_spills(
    target, instruction, count, most_instructions
):
    loops = listing("forward", ml_dtypes.bfloat16, target).inner_loops("multiply")
    full = [loop for loop in loops if len(matching(instruction, loop)) == count]
    assert len(full) >= 2
    for loop in full:
        assert len(loop) <= most_instructions and not matching(STACK, loop), loop


BFLOAT16, FLOAT8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


# A helper for a cast depends on the target and the dtype, and a stack probe on the system.
@pytest.mark.parametrize(
    ("target", "system", "dtype", "cache_dtype", "size"),
    [
        ("amx", "linux", BFLOAT16, FLOAT8, 72),
        ("avx512_bf16", "windows", BFLOAT16, BFLOAT16, 511),
        ("avx512", "windows", np.float16, np.int8, 127),
        ("avx512", "macos", BFLOAT16, FLOAT8, 72),
        ("avx2", "linux", BFLOAT16, BFLOAT16, 511),
        ("avx2", "windows", np.float16, FLOAT8, 19),
        ("avx2", "macos", np.float64, np.int8, 19),
        ("neon", "linux", np.float16, FLOAT8, 19),
        ("neon_bf16", "linux", BFLOAT16, np.int8, 19),
        ("neon", "macos", BFLOAT16, np.int8, 511),
        ("neon", "windows", np.float64, FLOAT8, 19),
        ("portable", "linux", np.float16, FLOAT8, 19),
        ("portable", "windows", BFLOAT16, np.int8, 19),
    ],
)
def test_no_kernel_calls_outside_itself(target, system, dtype, cache_dtype, size):
    launches = laden(dtype, cache_dtype, size)
    assert set(launches) == {"summarise", "forward", "backward", "append", "decode"}
    for name, planned in launches.items():
        code = Listing.of_kernel(planned, TARGETS[target], triple(target, system))
        assert not code.outside_symbols(), name


@pytest.mark.parametrize(
    ("target", "system", "dtype"),
    [
        ("avx512", "windows", np.float32),
        ("neon", "macos", np.float64),
        ("portable", "windows", np.float32),
    ],
)
def test_no_rule_calls_outside_the_kernel(monkeypatch, target, system, dtype):
    """Every function and every operation on integers, with a look-up in an array of halves."""
    x = graph.cast(KV_IDX // Q_IDX + (KV_IDX << H) * (Q_IDX >> KV_IDX % H), "float") * SCORE
    for function in graph.FUNCTIONS:
        x = graph.apply(function, x)
    score = x + graph.read("captured0", "float", graph.cast(x, "int"))
    traced = Traced(rules_of(KV_IDX // 7 * Q_IDX < H, score), (), (np.zeros(9, np.float16),))
    monkeypatch.setattr(framework, "trace", lambda *arguments: traced)
    q = np.zeros((1, 2, 64, 16), dtype)
    planned = dry_run(tilewise.attention, q, q, q, score_mod=print)["forward"]
    assert not Listing.of_kernel(planned, TARGETS[target], triple(target, system)).outside_symbols()


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_a_call_of_libc_would_be_noticed(target, system):
    def body(argument):
        x = argument.view(F32)
        x[0] = compute(F32, f"frem {x[0]}, {x[1].name}")

    symbols = Listing.of(body, TARGETS[target], triple(target, system)).outside_symbols()
    assert {name.lstrip("_") for name in symbols} in ({"fmodf"}, {"fmod"})


@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_a_stack_probe_on_windows_would_be_noticed(target):
    def body(argument):
        frame = program().stack_slot("[65536 x i8]")
        program().emit(f"store ptr {frame}, ptr {argument.name}")

    code = Listing.of(body, TARGETS[target], triple(target, "windows"))
    assert code.outside_symbols() == {"__chkstk"}
