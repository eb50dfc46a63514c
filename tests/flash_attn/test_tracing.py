"""A program that is traced at one batch size and length is right at others."""

import pytest
import torch
from torch.export import Dim

from tests.flash_attn.formula import DEVICE, SIZE, draw, ints, tables
from tilewise import flash_attn
from tilewise.flash_attn.bert_padding import pad_input, unpad_input
from tilewise.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb

COS, SIN = tables(64, 4)
CACHES = draw(2, 8, 64, 2, SIZE)
ROPE, XPOS = RotaryEmbedding(8, device=DEVICE), RotaryEmbedding(8, scale_base=16, device=DEVICE)


def packed(x, lengths):
    mask = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    rows, indices, offsets, longest, _ = unpad_input(x, mask)
    rows = apply_rotary_emb(rows, COS, SIN, cu_seqlens=offsets, max_seqlen=longest)
    out = flash_attn.flash_attn_varlen_func(rows, rows, rows, offsets, offsets, longest, longest)
    return pad_input(out, indices, x.shape[0], x.shape[1])


def cached(x, lengths):
    k_cache, v_cache = (cache.clone() for cache in CACHES)
    return flash_attn.flash_attn_with_kvcache(x, k_cache, v_cache, x, x, COS, SIN, lengths)


def xpos(x, _):
    XPOS._longest = 0  # or the eager calls between the traced ones would move the centre
    return XPOS(torch.stack([x] * 3, 2))


PROGRAMS = {
    "attention": lambda x, _: flash_attn.flash_attn_func(x, x, x, causal=True, window_size=(4, 0)),
    "packed": packed,
    "cached": cached,
    "offset from a shape": lambda x, _: apply_rotary_emb(x, COS, SIN, seqlen_offsets=x.shape[1]),
    "module": lambda x, _: ROPE(torch.stack([x] * 3, 2), seqlen_offset=3),
    "module with offsets": lambda x, n: ROPE(x.clone(), torch.stack([x] * 2, 2), n)[1],
    "xpos": xpos,
}


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, lengths):
        return self.function(x, lengths)


def inputs(batch, length):
    return draw(batch, length, 2, SIZE), ints([length - i % 2 for i in range(batch)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["export", "jit.trace"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_size_is_frozen(name, tracer):
    program, example = Program(PROGRAMS[name]), inputs(8, 6)
    program(*example)  # which fills whatever it keeps
    if tracer == "export":
        batch, length = Dim("batch", max=8), Dim("length", max=32)
        shapes = {0: batch, 1: length}, {0: batch}
        traced = torch.export.export(program, example, dynamic_shapes=shapes).module()
    else:
        traced = torch.jit.trace(program, example, check_trace=False)
    for sizes in ((3, 32), (8, 2), (1, 1)):
        torch.testing.assert_close(traced(*inputs(*sizes)), program(*inputs(*sizes)))
