"""The property tests on every target's tile shapes, with every array against an unreadable page.

A target that this machine lacks keeps its shapes, and runs on the instructions at hand.
"""

import numpy as np
import pytest
import torch

import tilewise
from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.backend import DEPTH
from tests.behaviour.draw import STRUCTURES, Structure, cached_case, dense_case, packed_case
from tilewise.cpu.simd import targets

# Each target compiles its own kernels, so the usual run takes one structure for each width of a
# number, and spreads the features over them.
ON_EVERY_TARGET = [
    Structure(torch.float64, 19, 7, ("bias", "softcap")),
    Structure(torch.float16, 40, 72, ("mask", "alibi_slopes")),
    Structure(torch.bfloat16, 33, 17, ("dropout",)),
    *(STRUCTURES[:9] if DEPTH > 1 else []),
]


@pytest.mark.parametrize("structure", ON_EVERY_TARGET, ids=str)
@pytest.mark.parametrize("target", targets.TARGETS)
def test_any_mix_of_options_sizes_and_strides(fenced_backend, choose_target, target, structure):
    choose_target(target)
    for rng in fenced_backend.generators(4, target, structure):
        for draw in dense_case, packed_case, cached_case:
            check_forward(fenced_backend, draw(rng, structure, fenced_backend), rng)
        check_gradients(fenced_backend, dense_case(rng, structure, fenced_backend), rng)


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


def test_intel_uses_the_slow_bfloat16_dot_product_only_on_request(monkeypatch):
    flags = frozenset([*targets.TARGETS["avx512_bf16"].features, "amx-tile", "amx-bf16"])
    monkeypatch.setattr(targets, "host_features", lambda: flags)
    monkeypatch.delenv("TILEWISE_TARGET", raising=False)
    assert targets.current_target() == targets.TARGETS["avx512"]
    monkeypatch.setenv("TILEWISE_TARGET", "avx512_bf16")
    assert targets.current_target() == targets.TARGETS["avx512_bf16"]


def test_apple_chips_widen_bfloat16(monkeypatch):
    monkeypatch.setattr(targets, "host_features", lambda: frozenset(["neon", "bf16"]))
    monkeypatch.delenv("TILEWISE_TARGET", raising=False)
    assert targets.current_target().name == "neon" and not targets.current_target().pairs


def test_an_unknown_target_is_refused(choose_target):
    choose_target("avx1024")
    with pytest.raises(ValueError, match="TILEWISE_TARGET"):
        tilewise.attention(*np.ones((3, 2, 8)))
