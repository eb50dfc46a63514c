"""A checkpointed region replays with the kernel that first ran it, wherever the patch ends."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tilewise.torch import patch

reentrant = functools.partial(checkpoint, use_reentrant=True)
hooked = functools.partial(checkpoint, use_reentrant=False)
REGIONS = {
    "reentrant": [reentrant],
    "hooks": [hooked],
    "hooks in hooks": [hooked, hooked],
    "hooks in reentrant": [reentrant, hooked],
    "reentrant in hooks": [hooked, reentrant],
}
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def gradient(layer, regions, around_forward=nullcontext, around_backward=nullcontext):
    def run(depth, x):
        if depth == len(regions):
            return layer(x)
        return regions[depth](functools.partial(run, depth + 1), x).sin()

    torch.manual_seed(0)
    x = torch.randn(2, 2, 9, 16, requires_grad=True)
    with around_forward():
        out = run(0, x)
    with around_backward():
        out.square().sum().backward()
    return x.grad


def unchecked(regions):
    return [lambda function, x: function(x)] * len(regions)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("regions", REGIONS.values(), ids=REGIONS)
@pytest.mark.parametrize(
    "patched",
    [(patch, nullcontext), (nullcontext, patch), (patch, patch)],
    ids=["forward", "backward", "both"],
)
def test_gradients_are_those_without_a_checkpoint(patched, regions, dropout):
    def layer(x):
        return torch_sdpa(x, x, x, dropout_p=dropout)

    expected = gradient(layer, unchecked(regions), *patched)
    assert_close(gradient(layer, regions, *patched), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("regions", REGIONS.values(), ids=REGIONS)
def test_a_region_may_patch_a_part_of_itself(regions):
    def layer(x):
        with patch():
            x = torch_sdpa(x, x, x, dropout_p=0.5)
        return torch_sdpa(x, x, x, dropout_p=0.5)

    assert_close(gradient(layer, regions), gradient(layer, unchecked(regions)))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("region", [reentrant, hooked], ids=["reentrant", "hooks"])
def test_a_replay_is_served_and_counted(region, dropout):
    with patch() as calls:
        gradient(lambda x: torch_sdpa(x, x, x, dropout_p=dropout).sin(), [region])
    assert (calls.served, calls.passed) == (2, 0)
