"""Checks a contender against `reference.dense`, on a few rows so that any size is quick."""

from functools import cached_property
from typing import Any

import numpy as np

from tilewise import reference
from tilewise.cli.bench.arrays import Array, Get
from tilewise.cli.bench.inputs import Inputs

ROWS = 16
STEP = 1e-5  # of the central differences, in float64

# Relative to the size of the result. These catch a wrong formula; `tilewise check` measures error.
TOLERANCE = {"float64": 1e-6, "float32": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}


class MismatchError(Exception):
    """A contender's answer is not the oracle's."""


class Sample:
    """Some consecutive query rows of one head, and everything that they read."""

    def __init__(self, inputs: Inputs, sequence: int, head: int, first_row: int) -> None:
        self.inputs, self.sequence, self.head = inputs, sequence, head
        self.rows = slice(first_row, first_row + ROWS)
        self.keys = slice(int(inputs.workload.k_lens[sequence]))

    def part(self, name: str, x: Array) -> Array:
        """This sample's view of an array that is shaped like the operand `name`."""
        if name == "bias":
            return x[0, self.head, self.rows, self.keys]
        if name == "sinks":
            return x[self.head]
        if name == "q":
            return self.inputs.head(x, self.sequence, self.head)[self.rows]
        kv_head = self.head // self.inputs.workload.group
        return self.inputs.head(x, self.sequence, kv_head)[self.keys]

    def operands(self) -> dict[str, Array]:
        inputs = self.inputs
        return {
            name: inputs.kv_head(name, self.sequence, self.head // inputs.workload.group)
            if name in ("k", "v")
            else self.part(name, x).astype(np.float64)
            for name, x in inputs.operands.items()
        }

    def attend(self, operands: dict[str, Array]) -> Array:
        w, slopes = self.inputs.workload, self.inputs.slopes
        return reference.dense(
            **operands,
            **self._score_rule,
            causal=w.causal,
            window=(w.window - 1, w.window - 1) if w.window else None,
            mask=w.visible(self.sequence)[self.rows, self.keys] if w.mask or w.rule else None,
            q_offset=int(w.positions(self.sequence)[self.rows.start]),
            scale=w.scales[-1],
            softcap=w.softcap,
            alibi_slopes=None if slopes is None else float(slopes[self.head]),
        )[0]

    @cached_property
    def _score_rule(self) -> dict[str, Any]:
        """The oracle sees this head as a plain matrix, so the rule is told which head it is."""
        score_mod = self.inputs.workload.mods().score_mod

        def for_this_head(score: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
            assert score_mod
            return score_mod(score, b + self.sequence, h + self.head, i, j)

        return {"score_mod": for_this_head} if score_mod else {}

    @cached_property
    def expected(self) -> Array:
        return self.attend(self.operands())


class Oracle:
    """The first rows of the first head, and the last of the last head of the longest sequence."""

    def __init__(self, inputs: Inputs) -> None:
        w, self.inputs = inputs.workload, inputs
        self.first = Sample(inputs, 0, 0, 0)
        self.last = Sample(inputs, int(w.k_lens.argmax()), w.heads[0] - 1, max(w.rows - ROWS, 0))

    @cached_property
    def grad_out(self) -> Array:
        """Zero outside the last sample, so that the gradients depend on its rows alone."""
        grad_out = np.zeros(self.inputs.out_shape, self.inputs.operands["q"].dtype)
        rows = self.last.part("q", grad_out)
        rows[:] = self.inputs.normal(rows.shape)
        return grad_out

    def check_output(self, out: Array, get: Get) -> None:
        for sample in (self.first, self.last):
            error = np.abs(get(sample.part("q", out)) - sample.expected).max()
            self._require("the output", error, np.abs(sample.expected).max())

    def check_gradients(self, gradients: dict[str, Array], get: Get) -> None:
        """Compares each gradient with the oracle's slope in a random direction, and in its own.

        The first alone could miss any error by chance, and the second one that leaves a part out.
        """
        sample, at = self.last, self.last.operands()
        grad_out = sample.part("q", self.grad_out).astype(np.float64)
        found = {name: get(sample.part(name, gradients[name])) for name in at}
        floor = 0.1 * np.linalg.norm(found["v"])  # with one key, only v has a gradient
        for name, x in at.items():
            norm = np.linalg.norm(found[name])
            random = np.random.default_rng(0).standard_normal(x.shape)
            for direction in random, found[name] / (norm or 1):
                moved = (at | {name: x + h * direction} for h in (STEP, -STEP))
                ahead, behind = map(sample.attend, moved)
                slope = np.sum(grad_out * (ahead - behind)) / (2 * STEP)
                error = abs(np.sum(found[name] * direction) - slope)
                self._require(f"the gradient of {name}", error, norm + floor)

    def _require(self, what: str, error: Array, size: Array) -> None:
        if not error <= TOLERANCE[self.inputs.workload.dtype] * size:  # NaN fails too
            raise MismatchError(f"{what} is off by {error:.2g}, at a size of {size:.2g}")
