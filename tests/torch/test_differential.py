"""Random programs, which must run and give the same results with tilewise as with torch alone.

`SEEDS=0:2000 pytest tests/torch/test_differential.py` draws more of them.
"""

import contextlib
import os
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close

import tilewise.torch

pytestmark = pytest.mark.filterwarnings("ignore")  # about torch's prototypes and deprecations

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:120").split(":")))
HEADS, SIZE = 2, 8
WIDTH = HEADS * SIZE
TRACERS = {"eager": 30, "trace": 4, "compile": 1, "export": 1}  # weights; the last two are slow
MODES = {
    "train": contextlib.nullcontext,
    "eval": torch.no_grad,
    "inference": torch.inference_mode,
    "frozen": contextlib.nullcontext,  # in eval, with gradients on and nothing that needs one
}


def draw_mask(draw, shape, kinds=("bool", "float")):
    """True is visible. Every row sees key 0, since torch's fast path gives NaN otherwise."""
    visible = torch.rand(shape) < 0.7
    visible[..., 0] = True
    if draw.choice(kinds) == "bool":
        return visible
    return torch.where(
        visible, draw.choice([0.0, 1.0]) * torch.randn(shape), -torch.inf
    ).index_fill(-1, torch.tensor(0), 0)


class Direct(nn.Module):
    """A call of the function itself, on inputs in any order in memory."""

    def __init__(self, draw):
        super().__init__()
        self.function = torch_sdpa
        batch, heads = draw.choice([1, 3]), draw.choice([2, 4])
        self.leading = draw.choice([(), (heads,), *[(batch, heads)] * 4, (2, batch, heads)])
        self.kv_leading, self.options = self.leading, {"scale": draw.choice([None, 0.5])}
        if self.leading and draw.random() < 0.3:
            self.kv_leading = (*self.leading[:-1], draw.choice([1, 2]))
            self.options["enable_gqa"] = self.kv_leading[-1] == 2 or draw.random() < 0.5
        self.order = draw.sample(range(len(self.leading) + 1), len(self.leading) + 1)
        self.value_size = draw.choice([SIZE] * 4 + [4])
        self.masking = draw.choice([None, "causal", "mask", "mask"])
        self.mask_axes = draw.randint(0, len(self.leading))
        # So little that no weight is dropped, but torch chooses the kernel that it has for dropout.
        self.options["dropout_p"] = draw.choice([0.0, 0.0, 0.0, 1e-12])
        self.seed = draw.random()

    def inputs(self, length):
        def stored(*shape):
            x = torch.randn(*(shape[axis] for axis in self.order), shape[-1])
            return x.movedim(tuple(range(len(self.order))), self.order).detach()

        draw, keys = random.Random(self.seed), length + (length > 5)
        inputs = {
            "q": stored(*self.leading, length, SIZE),
            "k": stored(*self.kv_leading, keys, SIZE),
            "v": stored(*self.kv_leading, keys, self.value_size),
        }
        if self.masking == "mask":
            leading = [draw.choice([1, size]) for size in self.leading[self.mask_axes :]]
            inputs["mask"] = draw_mask(draw, (*leading, length, keys))
        return inputs

    def forward(self, q, k, v, mask=None):
        return self.function(q, k, v, mask, is_causal=self.masking == "causal", **self.options)


class Layers(nn.Module):
    """One of torch's own modules."""

    def __init__(self, draw):
        super().__init__()
        self.kind = draw.choice(["attention", "layer", "encoder", "encoder", "transformer"])
        self.batch_first, self.need_weights = draw.random() < 0.8, draw.random() < 0.2
        how = {"dropout": 0.0, "batch_first": self.batch_first}
        # At ReLU's kink, rounding alone would change a gradient.
        how_layer = how | {"dim_feedforward": 8, "activation": "gelu"}
        how_layer["norm_first"] = draw.random() < 0.2
        if self.kind == "attention":
            self.module = nn.MultiheadAttention(WIDTH, HEADS, **how)
        elif self.kind == "transformer":
            self.module = nn.Transformer(WIDTH, HEADS, 1, 1, **how_layer)
        else:
            self.module = nn.TransformerEncoderLayer(WIDTH, HEADS, **how_layer)
        if self.kind == "encoder":
            norm = draw.choice([None, nn.LayerNorm(WIDTH)])
            self.module = nn.TransformerEncoder(self.module, 2, norm)
        self.masks = draw.choice(["", "nested", "padding", "padding", "mask", "mask padding"])
        self.seed = draw.random()

    def inputs(self, length):
        draw, lengths = random.Random(self.seed), [length - 1, 1, length - 2]
        if self.masks == "nested":
            return {"x": torch.nested.nested_tensor([torch.randn(n, WIDTH) for n in lengths])}
        inputs = {"x": torch.randn((3, length, WIDTH) if self.batch_first else (length, 3, WIDTH))}
        if "padding" in self.masks:
            at_the_end = torch.arange(length) >= torch.tensor(lengths)[:, None]
            anywhere = ~draw_mask(draw, (3, length), ["bool"])
            inputs["padding"] = draw.choice([at_the_end, at_the_end, anywhere])
        if "mask" in self.masks:
            mask = draw_mask(draw, draw.choice([(length, length), (3 * HEADS, length, length)]))
            inputs["mask"] = ~mask if mask.dtype is torch.bool else mask
        return inputs

    def forward(self, x, padding=None, mask=None):
        if self.kind == "attention":
            return self.module(x, x, x, padding, self.need_weights, mask)[0]
        if self.kind == "transformer":
            return self.module(x, x, src_mask=mask, src_key_padding_mask=padding)
        return self.module(x, mask, padding)


class Program:
    def __init__(self, seed):
        draw, self.seed = random.Random(seed), seed
        torch.manual_seed(seed)
        self.model = draw.choice([Direct, Layers])(draw)
        self.mode = draw.choice(["train", "train", *MODES])
        (self.tracer,) = draw.choices(list(TRACERS), list(TRACERS.values()))
        self.autocast = draw.random() < 0.15
        names = list(self.model.inputs(5))
        self.from_inference = [name for name in names if draw.random() < 0.1]
        self.edited = [name for name in (*names, "out") if draw.random() < 0.2]
        self.learned = [name for name in names if draw.random() < 0.7]
        self.model.train(self.mode == "train").requires_grad_(self.mode != "frozen")

    def inputs(self, length):
        inputs = self.model.inputs(length)
        for name, x in inputs.items():
            if name in self.from_inference:
                with torch.inference_mode():
                    inputs[name] = x.clone()
            elif self.mode == "train" and name in self.learned and x.is_floating_point():
                x.requires_grad_()
        return inputs

    def traced(self, length):
        if self.tracer == "compile":
            torch.compiler.reset()
            return torch.compile(self.model, backend="aot_eager")
        if self.tracer == "export":
            return torch.export.export(self.model, (), self.inputs(length)).module()
        if self.tracer == "trace":
            return torch.jit.trace(self.model, example_kwarg_inputs=self.inputs(5))
        return self.model

    def run(self):
        """The result, its strides, and the gradients."""
        torch.manual_seed(self.seed)
        inputs = self.inputs(7)
        with MODES[self.mode](), torch.autocast("cpu", enabled=self.autocast):
            out = self.traced(7)(**inputs)
        if out.is_nested:
            return out.unbind(), None, None
        strides = [stride for stride, size in zip(out.stride(), out.shape, strict=True) if size > 1]
        if "out" in self.edited:
            out += torch.ones((), requires_grad=True)
        with torch.no_grad():
            for name in set(self.edited) - {"out"}:
                inputs[name].zero_()
        if self.mode != "train":
            return out, strides, None
        leaves = [x for x in (*inputs.values(), *self.model.parameters()) if x.requires_grad]
        d_out = torch.arange(out.numel()).view(out.shape).cos()
        return out, strides, torch.autograd.grad(out, leaves, d_out, allow_unused=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_that_runs_in_torch_gives_the_same_with_tilewise(seed):
    for attempt in range(1000 * seed, 1000 * (seed + 1)):
        program = Program(attempt)
        with contextlib.suppress(Exception):  # torch itself refuses many of them
            expected = program.run()
            break
    bound = 0.1 if program.autocast else 2e-4

    def compare(got):
        assert got[1] == expected[1]
        assert_close(got[::2], expected[::2], atol=bound, rtol=bound)

    with tilewise.torch.patch() as calls:
        compare(program.run())
    if program.tracer == "eager" and not getattr(program.model, "need_weights", False):
        assert (calls.served > 0, calls.reason) == (True, None)
    if isinstance(program.model, Direct):
        program.model.function = tilewise.torch.scaled_dot_product_attention
        compare(program.run())
