import pytest
import torch

from tests.flash_attn.formula import DEVICE, assert_near, draw, ints, rotate, tables
from tilewise.flash_attn.layers import rotary
from tilewise.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb

both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def rotate_each(sequences, cos, sin, starts, interleaved):
    return [
        rotate(x, cos, sin, range(start, start + len(x)), interleaved)
        for x, start in zip(sequences, starts, strict=True)
    ]


def assert_same_with_gradient(actual, expected, leaf):
    assert_near(actual, expected)
    upstream = draw(*actual.shape, seed=1)
    assert_near(*(torch.autograd.grad((y * upstream).sum(), leaf)[0] for y in (actual, expected)))


@both_pairings
@pytest.mark.parametrize("half", [2, 4])
@pytest.mark.parametrize("starts", [0, 3, [4, 0]])
@pytest.mark.parametrize("inplace", [False, True])
def test_each_token_turns_by_its_position(interleaved, half, starts, inplace):
    leaf, (cos, sin) = draw(2, 5, 3, 8).requires_grad_(), tables(9, half)
    offsets, starts = (ints(starts), starts) if starts == [4, 0] else (starts, [starts] * 2)
    x = leaf.clone()
    out = apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets)
    assert out is x if inplace else x.equal(leaf)
    expected = torch.stack(rotate_each(leaf, cos, sin, starts, interleaved))
    assert_same_with_gradient(out, expected, leaf)


@both_pairings
def test_positions_restart_in_each_packed_sequence(interleaved):
    x, (cos, sin), starts = draw(20, 3, 8).requires_grad_(), tables(9, 3), [1, 7, 4, 9]
    out = apply_rotary_emb(x, cos, sin, interleaved, False, ints(starts), ints([0, 3, 3, 8, 8]), 5)
    expected = rotate_each(x[:8].split([3, 0, 5, 0]), cos, sin, starts, interleaved)
    assert_same_with_gradient(out, torch.cat([*expected, x[8:]]), x)


@pytest.mark.parametrize("source", ["leaf", "unbind"])
def test_in_place_takes_tensors_that_autograd_would_not_write_to(source):
    leaf, (cos, sin) = draw(2, 5, 3, 8).requires_grad_(), tables(5, 4)
    expected = torch.stack(rotate_each(leaf, cos, sin, [0, 0], False))
    x = leaf if source == "leaf" else torch.stack([leaf, leaf]).unbind()[0]
    assert_same_with_gradient(apply_rotary_emb(x, cos, sin, inplace=True), expected, leaf)
    assert_near(x, expected)


@pytest.mark.parametrize("source", ["leaf", "clone"])
def test_in_place_gives_trainable_tables_their_gradients(source):
    leaf, both = draw(2, 5, 3, 8).requires_grad_(), torch.stack(tables(5, 4)).requires_grad_()
    expected = apply_rotary_emb(leaf.detach().clone(), *both)
    x = leaf if source == "leaf" else leaf.clone()
    assert_same_with_gradient(apply_rotary_emb(x, *both, inplace=True), expected, both)


def test_half_precision_is_rounded_once():
    x, (cos, sin) = draw(2, 5, 3, 8).bfloat16(), (t.bfloat16() for t in tables(5, 4))
    expected = torch.stack(rotate_each(x, cos, sin, [0, 0], False)).float().bfloat16()
    assert apply_rotary_emb(x, cos, sin).equal(expected)
    assert rotary.apply_rotary_emb_torch(x, cos.expand(2, 5, 4), sin.expand(2, 5, 4)).equal(
        expected
    )


@both_pairings
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_turns_q_and_k_and_leaves_v(form, scale_base, interleaved):
    module = RotaryEmbedding(6, 100, interleaved, scale_base).to(DEVICE, torch.bfloat16)
    module(draw(1, 2, 3, 1, 8))  # so that its tables must grow
    positions, pairs = torch.arange(9.0, device=DEVICE)[:, None], torch.arange(3.0, device=DEVICE)
    angles = positions / 100 ** (pairs / 3)
    scale = ((2 * pairs + 2.4) / 8.4) ** ((positions - 4) / 16) if scale_base else 1
    sizes = [4, 1, 1] if form == "grouped" else [2, 2, 2]
    leaf = draw(2, 5, 6, 8).requires_grad_()
    q, k, v = leaf.split(sizes, 2)
    turned = [
        torch.stack(rotate_each(x, angles.cos() * s, angles.sin() * s, [4, 1], interleaved))
        for x, s in ((q, scale), (k, 1 / scale))
    ]

    x, offsets = leaf.clone(), ints([4, 1])
    if form == "q and kv":
        q, kv = module(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), offsets, max_seqlen=9)
        out = torch.cat([q, kv.flatten(2, 3)], 2)
    elif form == "qkv":
        out = module(x.unflatten(2, (3, 2)), seqlen_offset=offsets).flatten(2, 3)
    else:
        out = module(x, seqlen_offset=offsets, num_heads_q=4)
    assert_same_with_gradient(out, torch.cat([*turned, v], 2), leaf)
    assert x.equal(out) and not module.state_dict()


def test_a_module_that_layers_on_two_devices_share_keeps_its_tables_short():
    module = RotaryEmbedding(8)
    for device in ["meta", "cpu"] * 4:
        module(torch.ones(1, 5, 3, 1, 8, device=device))
    assert module._tables.shape[1] == 5


def test_tables_made_in_inference_mode_serve_training():
    module, leaf = RotaryEmbedding(8), draw(1, 5, 3, 1, 8).requires_grad_()
    with torch.inference_mode():
        module(leaf.clone())
    assert_same_with_gradient(module(leaf.clone()), RotaryEmbedding(8)(leaf.clone()), leaf)


@pytest.mark.parametrize(
    ("message", "given"),
    [
        ("from 1 to 5", {"seqlen_offsets": 1}),
        ("from -1 to 4", {"seqlen_offsets": torch.tensor([-1, 0])}),
        ("seqlen_offsets", {"seqlen_offsets": torch.tensor([0, 0, 0])}),
        ("seqlen_offsets", {"seqlen_offsets": 0.5}),
        ("x must be", {"cu_seqlens": torch.tensor([0, 2])}),
        ("one shape", {"sin": torch.ones(5, 1)}),
        ("4 columns at most", {"cos": torch.ones(5, 8), "sin": torch.ones(5, 8)}),
        ("positions, R / 2", {"cos": torch.ones(2, 5, 4)}),
    ],
)
def test_bad_arguments_are_named(message, given):
    good = {"x": torch.ones(2, 5, 3, 8), "cos": torch.ones(5, 4), "sin": torch.ones(5, 4)}
    with pytest.raises(ValueError, match=message):
        apply_rotary_emb(**good | given, inplace=True)
    assert (good["x"] == 1).all()
