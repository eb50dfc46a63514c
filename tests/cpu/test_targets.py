"""The property tests on every target's tile shapes, with every array against an unreadable page.

A target that this machine lacks keeps its shapes, and runs on the instructions at hand.
"""

from unittest import mock

import numpy as np
import pytest
import torch

import tilewise
from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.backend import DEPTH
from tests.behaviour.draw import STRUCTURES, Structure, cached_case, dense_case, packed_case
from tilewise.cpu.simd import host, targets

# Each target compiles its own kernels, so the usual run takes one structure for each width of a
# number, and spreads the features over them.
ON_EVERY_TARGET = [
    Structure(torch.float64, 19, 7, ("bias", "softcap")),
    Structure(torch.float16, 40, 72, ("mask", "alibi_slopes")),
    Structure(torch.bfloat16, 33, 17, ("dropout",)),
    *(STRUCTURES[:9] if DEPTH > 1 else []),
]


@pytest.mark.parametrize(
    ("target", "structure"),
    [
        (name, structure)
        for name, target in targets.TARGETS.items()
        for structure in ON_EVERY_TARGET
        # In other dtypes, a target for bfloat16 has the code of the next one.
        if structure.dtype == torch.bfloat16 or not (target.pairs or target.matrix)
    ],
    ids=str,
)
def test_any_mix_of_options_sizes_and_strides(fenced_backend, choose_target, target, structure):
    choose_target(target)
    for rng in fenced_backend.generators(4, target, structure):
        for draw in dense_case, packed_case, cached_case:
            check_forward(fenced_backend, draw(rng, structure, fenced_backend), rng)
        check_gradients(fenced_backend, dense_case(rng, structure, fenced_backend), rng)


@pytest.mark.parametrize("target", ["amx", "neon_bf16"])
def test_a_matrix_instruction_takes_no_key_from_beyond_its_tile(choose_target, target):
    """The first 64 queries end at an odd key, in the middle of an instruction's depth."""
    choose_target(target)
    q = k = torch.zeros(1, 1, 128, 8, dtype=torch.bfloat16)
    v = torch.ones_like(k)
    v[:, :, 66:] = torch.nan
    assert tilewise.attention(q, k, v, causal=True, q_offset=1)[:, :, :64].eq(1).all()


def test_transposed_values_in_pairs_are_packed_within_their_rows(choose_target):
    choose_target("avx512_bf16")
    q = torch.zeros(1, 1, 40, 16, dtype=torch.bfloat16)
    assert tilewise.attention(q, q, torch.ones_like(q.mT.contiguous()).mT).eq(1).all()


def test_a_padded_key_that_shares_a_word_with_a_visible_one_stays_hidden(choose_target):
    choose_target("avx512_bf16")
    q, k, v = torch.ones(3, 1, 1, 40, 8, dtype=torch.bfloat16)
    mask = (torch.arange(40) >= 37).expand(40, 40)
    assert tilewise.attention(q * 0, k, v, mask=mask).eq(1).all()


@pytest.mark.parametrize(
    ("hidden", "expected"),
    [
        ((), "avx512_bf16"),
        (("avx512bf16",), "avx512"),
        (("avx512bw",), "avx2"),
        (("fma",), "portable"),
    ],
)
def test_a_feature_that_a_virtual_machine_hides_is_not_used(monkeypatch, hidden, expected):
    flags = frozenset(targets.TARGETS["avx512_bf16"].features).union(["sse4a"]).difference(hidden)
    monkeypatch.setattr(targets, "host_features", lambda: flags)
    monkeypatch.delenv("TILEWISE_TARGET", raising=False)
    assert targets.current_target().name == expected
    for name in targets.TARGETS:
        monkeypatch.setenv("TILEWISE_TARGET", name)
        assert targets.current_target().name == name
        assert flags.issuperset(targets.current_target().features)


@pytest.mark.parametrize(
    ("flags", "short"),
    [(["sse4a", "vaes"], True), (["sse4a"], False), (["vaes"], False)],
    ids=["Zen 3", "Zen 2", "Alder Lake"],
)
def test_only_zen_3_gets_short_register_tiles(monkeypatch, flags, short):
    flags = frozenset(targets.TARGETS["avx2"].features).union(flags)
    monkeypatch.setattr(targets, "host_features", lambda: flags)
    monkeypatch.delenv("TILEWISE_TARGET", raising=False)
    assert targets.current_target().short_tiles == short


INTEL = {*targets.TARGETS["avx512_bf16"].features, "amx-tile", "amx-bf16"}


@pytest.mark.parametrize(("granted", "expected"), [(True, "amx"), (False, "avx512")])
def test_intel_gets_amx_if_the_system_grants_it_and_never_the_slow_dot_product(
    monkeypatch, granted, expected
):
    monkeypatch.setattr(host.llvm, "get_process_triple", lambda: "x86_64-unknown-linux-gnu")
    monkeypatch.setattr(host.llvm, "get_host_cpu_features", lambda: dict.fromkeys(INTEL, True))
    monkeypatch.setattr(host, "_request_tiles", lambda: granted)
    monkeypatch.setattr(targets, "host_features", host.host_features.__wrapped__)
    monkeypatch.delenv("TILEWISE_TARGET", raising=False)
    assert targets.current_target() == targets.TARGETS[expected]
    assert not targets.current_target().pairs
    monkeypatch.setenv("TILEWISE_TARGET", "amx")
    assert targets.current_target().has("amx-tile") == granted
    monkeypatch.setenv("TILEWISE_TARGET", "avx512_bf16")
    assert targets.current_target() == targets.TARGETS["avx512_bf16"]


@pytest.mark.parametrize(("name", "asks"), [("", True), ("amx", True), ("avx512", False)])
def test_amx_is_not_requested_if_the_user_names_another_target(monkeypatch, name, asks):
    libc = mock.Mock(**{"syscall.return_value": 0})
    monkeypatch.setenv("TILEWISE_TARGET", name)
    with mock.patch("sys.platform", "linux"), mock.patch("ctypes.CDLL", return_value=libc):
        assert host._request_tiles() == libc.syscall.called == asks


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("Features\t: fp asimd i8mm bf16 dgh\nCPU implementer\t: 0x41\n", "neon_bf16"),
        ("Features\t: fp asimd asimddp\nCPU implementer\t: 0x41\n", "neon"),
        ("Features\t: fp asimd i8mm bf16 bti\nCPU implementer\t: 0x61\n", "neon"),
        ("", "neon"),
    ],
    ids=["Graviton 3", "Graviton 2", "Linux on an Apple chip", "macOS"],
)
def test_only_arms_own_cores_get_bfmmla(monkeypatch, cpuinfo, expected):
    monkeypatch.setattr(targets, "host_features", lambda: host.arm_features(cpuinfo))
    monkeypatch.delenv("TILEWISE_TARGET", raising=False)
    assert targets.current_target() == targets.TARGETS[expected]


def test_an_unknown_target_is_refused(choose_target):
    choose_target("avx1024")
    with pytest.raises(ValueError, match="TILEWISE_TARGET"):
        tilewise.attention(*np.ones((3, 2, 8)))
