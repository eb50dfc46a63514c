"""The tangents of the forward and the backward pass, with the arrays against unreadable pages."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.behaviour.backend import DEPTH, Backend
from tests.behaviour.cases import Case
from tests.behaviour.draw import (
    FEATURES,
    Sizes,
    Structure,
    dense_case,
    normal,
    packed_case,
    plain_case,
)
from tests.behaviour.draw_rules import RandomRules, random_rules
from tests.cpu.dry import dry_run
from tests.cpu.fence import FencedBackend, fenced
from tests.cpu.fresh import in_fresh_process
from tests.cpu.listing import Listing
from tests.cpu.tangents import attend_with_tangents, check_tangents
from tests.cpu.test_footprint import SCRATCH, peak_of, uniform
from tilewise.arrays import passes
from tilewise.arrays.numpy import NUMPY
from tilewise.arrays.torch.framework import Torch
from tilewise.cpu.backend import CpuBackend
from tilewise.cpu.simd.targets import TARGETS
from tilewise.problem.call import Call, check_options

WIDE = Structure(torch.float64, 19, 7)


class CompactBackend(FencedBackend):
    """It keeps the order of the axes, since each other order may compile three more kernels."""

    def place(self, x, rng):
        return fenced(x.shape, x.dtype, rng).copy_(x)


@pytest.fixture
def cpu(monkeypatch, fenced_backend):
    backend, rng = fenced_backend if DEPTH > 1 else CompactBackend(), np.random.default_rng(0)
    monkeypatch.setattr(Torch, "attend", attend_with_tangents(lambda x: backend.place(x, rng)))
    yield backend
    tilewise.set_num_threads(None)


def with_sinks(case, rng):
    wide = torch.promote_types(case.q.dtype, torch.float32)
    return case.with_options(sinks=normal(rng, case.q.shape[1], dtype=wide))


def learned_case(rng, sizes):
    """A case with every built-in tensor that can have a tangent."""
    return with_sinks(plain_case(rng, WIDE, sizes), rng).with_options(
        bias=normal(rng, sizes.queries, sizes.keys),
        alibi_slopes=normal(rng, sizes.kv_heads * sizes.group).abs() / 8,
        causal=True,
    )


@pytest.mark.parametrize(
    ("draw", "structure", "target"),
    [
        (dense_case, Structure(torch.float64, 19, 7, FEATURES), None),
        (dense_case, Structure(torch.float32, 64, 64), None),
        (dense_case, Structure(torch.float16, 40, 72, ("mask",)), "neon"),
        (packed_case, Structure(torch.bfloat16, 33, 17, ("softcap", "dropout")), "avx512_bf16"),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_any_mix_of_options_and_sizes(cpu, choose_target, draw, structure, target):
    if target:
        choose_target(target)
    for rng in cpu.generators(4, "tangents", structure):
        check_tangents(cpu, with_sinks(draw(rng, structure, cpu), rng), rng)


@pytest.mark.parametrize(
    ("moving", "wanted"),
    [
        (["q"], ["k"]),
        (["k", "d_out"], ["v"]),
        (["v", "sinks", "d_lse"], ["q", "sinks"]),
        (["bias", "alibi_slopes"], ["bias", "alibi_slopes"]),
    ],
    ids="-".join,
)
def test_some_tangents_and_some_gradients_alone(cpu, moving, wanted):
    rng = np.random.default_rng(0)
    check_tangents(cpu, learned_case(rng, Sizes(2, 1, 2, 21, 30)), rng, moving, wanted)


def test_every_kind_of_captured_array_in_a_rule_that_is_not_linear(cpu):
    rng = np.random.default_rng(0)
    shapes = {"gain": (2,), "by_key": (150,), "by_distance": (9,), "dense": (40, 150), "grid": (5,)}
    score = (
        "torch.sin(s * gain[h] + by_key[j] * by_distance[(j - i).clamp(-4, 4) + 4])"
        " + dense[i, j] * torch.where(i > j, s * s, grid[i * j % 5])"
    )
    learned = {name: normal(rng, *shape) for name, shape in shapes.items()}
    rules = RandomRules("(i // 16 != j // 16) & (i != 7)", score, {}, learned)
    case = plain_case(rng, WIDE, Sizes(2, 1, 2, 40, 150)).with_options(q_offset=0)
    check_tangents(cpu, case, rng, rules=rules)


@pytest.mark.parametrize("seed", range(DEPTH))
def test_any_rule(cpu, seed):
    rules = random_rules(np.random.default_rng(seed))
    for rng in cpu.generators(1, "tangents of rules", seed):
        case = with_sinks(dense_case(rng, WIDE, cpu), rng)
        case = case.with_options(q_offset=case.options.get("q_offset", 0))
        check_tangents(cpu, case, rng, rules=rules)


@dataclass(frozen=True, repr=False)
class SelectedCase(Case):
    """It lists the keys that its mask shows."""

    def run(self, backend, rng):
        options = dict(self.options)
        mask = options.pop("mask")
        entries = torch.where(mask, torch.arange(mask.shape[-1]), -1)
        return Case(self.q, self.k, self.v, options | {"key_indices": entries}).run(backend, rng)


def test_lists_of_keys(cpu):
    rng = np.random.default_rng(0)
    case = plain_case(rng, WIDE, Sizes(2, 2, 3, 9, 400))
    mask = torch.from_numpy(rng.random((2, 1, 9, 400)) < rng.random((9, 1)))
    options = {"mask": mask, "causal": True, "bias": normal(rng, 9, 400)}
    check_tangents(cpu, SelectedCase(case.q, case.k, case.v, options), rng)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (20, 9)])
@pytest.mark.parametrize("sink", [0.5, 40.0])
def test_rows_that_see_no_key_or_hardly_any_beside_a_sink(cpu, queries, keys, sink):
    rng = np.random.default_rng(0)
    case = learned_case(rng, Sizes(2, 1, 2, queries, keys))
    found = check_tangents(cpu, case.with_options(sinks=torch.full((2,), sink).double()), rng)
    assert found["out"][:, :, max(queries - keys, 0) :].all() or not keys


@pytest.mark.parametrize(("queries", "keys"), [(3, 2500), (300, 400)], ids=["split", "chained"])
def test_more_threads_than_cores_change_no_bit(cpu, queries, keys):
    case, found = learned_case(np.random.default_rng(0), Sizes(2, 1, 2, queries, keys)), []
    for threads in 1, 7:
        tilewise.set_num_threads(threads)
        found.append(check_tangents(cpu, case, np.random.default_rng(1)))
    assert_close(*found, rtol=0, atol=0)


def test_tangents_may_have_any_strides(monkeypatch):
    def reverse_axes(x):
        order = list(reversed(range(x.ndim)))
        return x.permute(order).contiguous().permute(order)

    monkeypatch.setattr(Torch, "attend", attend_with_tangents(reverse_axes))
    rng = np.random.default_rng(0)
    check_tangents(Backend("cpu"), learned_case(rng, Sizes(2, 1, 2, 21, 30)), rng)


def run_passes(inputs, tangents, d_out, window=None, offsets=None):
    """Both tangents of a causal call on NumPy arrays, of all its differentiable inputs."""
    kind, indices = ("dense", {}) if offsets is None else ("packed", {"cu_seqlens_q": offsets})
    options = check_options(kind, "bhsd", True, window, None, None, 0.0, False, None, False)
    call = Call(options, inputs, indices)
    saved = passes.forward(NUMPY, call, "saved")
    saved.setdefault("unrounded", saved.pop("out"))
    results = passes.forward_tangent(NUMPY, call, saved, tangents)
    upstream = saved | {"d_out": d_out}
    return results | passes.backward_tangent(NUMPY, call, upstream, tangents | results, [*tangents])


def draw_qkv(*shape):
    return dict(zip("qkv", uniform(3, *shape) - 0.5, strict=True))


def test_a_key_that_has_all_the_weight_passes_on_only_the_tangent_of_its_value():
    inputs = draw_qkv(40, 64)
    tangents = {name: 100 * x[::-1] for name, x in inputs.items()}
    found = run_passes(inputs, tangents, inputs["q"], window=1)
    assert np.array_equal(found["out"], tangents["v"])
    assert not found["v"].any()


def test_an_offset_that_the_tangents_of_a_row_s_scores_share_costs_no_accuracy():
    q, k, v, t_k = normal(np.random.default_rng(0), 4, 300, 64, dtype=torch.float32)

    def tangent(attend, dtype):
        at = [x.to(dtype) for x in (q, k, v + 3, t_k + 100)]
        return torch.func.jvp(lambda k: attend(at[0], k, at[2]), (at[1],), (at[3],))[1]

    def formula(q, k, v):
        return (q @ k.T / 8).softmax(-1) @ v

    exact = tangent(formula, torch.float64)
    ours, theirs = (tangent(f, torch.float32) - exact for f in (tilewise.attention, formula))
    assert ours.abs().max() < theirs.abs().max()


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_tangent_of_a_sequence_has_the_same_bits_whatever_else_is_in_the_batch(packed):
    arrays = normal(np.random.default_rng(0), 4, 4, 50, 2, 64, dtype=torch.float32)
    arrays[2] += 3
    t_k = arrays[3]
    t_k[0] += 100  # only this sequence needs a second run
    t_k[2] *= 1e4
    t_k[3, 0, 0, 0] = torch.nan

    def tangents(q, k, v, t_k):
        def attend(k):
            if not packed:
                return tilewise.attention(q, k, v, layout="bshd", return_lse=True)
            offsets = torch.arange(len(q) + 1).repeat_interleave(2) * 50  # with empty sequences
            rows = (x.flatten(0, 1) for x in (q, k, v))
            results = tilewise.varlen_attention(*rows, offsets, return_lse=True)
            return [x.unflatten(0, (-1, 50)) for x in results]

        return torch.func.jvp(attend, (k,), (t_k,))[1]

    together = tangents(*arrays)
    for i in range(4):
        alone = tangents(*arrays[:, i : i + 1])
        assert_close([x[i : i + 1] for x in together], alone, rtol=0, atol=0, equal_nan=True)


def test_a_sequence_of_one_token_does_not_ask_for_a_second_run(monkeypatch):
    runs, run = [], CpuBackend.forward_tangent
    monkeypatch.setattr(CpuBackend, "forward_tangent", lambda *x: runs.append(run(*x)))
    inputs = draw_qkv(40, 64)
    run_passes(inputs, {"q": inputs["v"]}, inputs["q"], offsets=[0, 1, 40])
    assert len(runs) == 1


@pytest.mark.parametrize(("queries", "keys"), [(3, 2500), (30, 21)], ids=["split", "empty rows"])
def test_a_second_run_around_the_first_t_lse_gives_the_same_tangents(
    cpu, monkeypatch, queries, keys
):
    monkeypatch.setattr(passes, "MAX_CANCELLATION", 0)
    rng = np.random.default_rng(0)
    check_tangents(cpu, learned_case(rng, Sizes(2, 1, 2, queries, keys)), rng)


def test_rows_past_the_last_offset_have_zero_tangents():
    inputs = draw_qkv(40, 64)
    found = run_passes(inputs, inputs, inputs["q"], offsets=[0, 9, 30])
    assert all(x[:30].any() and not x[30:].any() for x in found.values())


@pytest.mark.parametrize("sinks", [{}, {"sinks": np.zeros((), np.float32)}], ids=["", "sink"])
def test_the_tangent_of_a_query_that_sees_no_key_may_hold_anything(sinks):
    """The gradient of a norm is NaN where dq is 0, and a double backward hands it in here."""
    tangents = draw_qkv(20, 64)
    inputs = draw_qkv(20, 64) | sinks | {"mask": np.arange(20)[:, None] != 5}
    expected = run_passes(inputs, tangents, inputs["q"])
    tangents["q"][5] = np.nan
    np.testing.assert_equal(run_passes(inputs, tangents, inputs["q"]), expected)


def test_a_tangent_of_the_wrong_shape_is_refused():
    inputs = draw_qkv(40, 64)
    with pytest.raises(ValueError, match=r"tangent of k must have shape \(40, 64\), got \(39, 64"):
        run_passes(inputs, {"k": inputs["k"][1:]}, inputs["q"])


def test_the_backward_tangent_needs_the_forward_one(monkeypatch):
    monkeypatch.setattr(passes, "forward_tangent", lambda *arguments: {})
    inputs = draw_qkv(40, 64)
    with pytest.raises(ValueError, match="what forward_tangent returns"):
        run_passes(inputs, inputs, inputs["q"])


@in_fresh_process
def test_memory_is_that_of_the_results():
    small, x = draw_qkv(999, 64), draw_qkv(2**17, 64)
    run_passes(small, small, small["q"], window=64)
    found, peak = peak_of(lambda: run_passes(x, x, x["q"], window=64))
    assert np.isfinite(found["k"]).all()
    assert peak < 5.2 * x["q"].nbytes + SCRATCH  # out, and the tangents of out, dq, dk and dv


def test_the_kernels_call_nothing_outside_themselves():
    inputs = {name: x.astype(ml_dtypes.bfloat16) for name, x in draw_qkv(64, 19).items()}
    launches = dry_run(run_passes, inputs, inputs, inputs["q"])
    for name in "forward_tangent", "backward":
        code = Listing.of_kernel(launches[name], TARGETS["neon"], "aarch64-pc-windows-msvc-elf")
        assert not code.outside_symbols(), name
