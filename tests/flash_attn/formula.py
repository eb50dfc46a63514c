"""flash_attn's meaning in float64 torch, sharing nothing with tilewise."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = 16


def draw(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_near(actual, expected, atol=3e-5):
    torch.testing.assert_close(actual.double(), expected.double(), atol=atol, rtol=0)


def attend(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None
):
    """One sequence, `(S, H, D)`: (out, lse as `(H, S)`)."""
    group = q.shape[1] // k.shape[1]
    q, k, v = q.double(), *(x.double().repeat_interleave(group, 1) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    if softcap > 0:
        scores = torch.tanh(scores / softcap) * softcap
    i, j = torch.arange(len(q), device=q.device), torch.arange(len(k), device=q.device)
    ahead = j - (i[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    weights = scores.exp() * visible
    total = weights.sum(-1)
    out = torch.einsum("hij,jhd->ihd", weights / total.where(total > 0, 1)[..., None], v)
    return out, total.log().where(total > 0, torch.inf)


def attend_each(qs, ks, vs, alibi_slopes=None, **options):
    """(outs, lses), with an entry for each sequence."""
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    sequences = zip(qs, ks, vs, slopes, strict=True)
    return zip(*[attend(*x, alibi_slopes=slope, **options) for *x, slope in sequences], strict=True)


def tables(length, half):
    angles = draw(length, half)
    return angles.cos(), angles.sin()


def rotate(x, cos, sin, positions, interleaved):
    """One sequence, `(S, H, D)`, with each pair of columns as a complex number."""
    pairs, positions = torch.arange(cos.shape[1]), list(positions)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    x = x.double().clone()
    turn = torch.complex(cos[positions].double(), sin[positions].double())[:, None]
    z = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x
