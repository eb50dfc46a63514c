"""Checks a contender against `reference.dense`, on a few rows so that any size is quick."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tilewise import reference
from tilewise.cli.bench.arrays import Array, Get
from tilewise.cli.bench.inputs import Inputs

ROWS = 16
STEP = 1e-5  # of the central differences, in float64
INNER_STEP = 1e-3  # within a second derivative, where rounding is divided by both steps
PENALTY_SCALE = 16  # of the loss; without it, a penalty's gradients are subnormal in float16

Loss = Callable[[dict[str, Array]], Array]  # of a sample's operands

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
            **self._lists,
            causal=w.causal,
            window=(w.window - 1, w.window - 1) if w.window else None,
            mask=w.visible(self.sequence)[self.rows, self.keys] if w.mask or w.rule else None,
            q_offset=int(w.positions(self.sequence)[self.rows.start]),
            scale=w.scales[-1],
            softcap=w.softcap,
            alibi_slopes=None if slopes is None else float(slopes[self.head]),
        )[0]

    def parts(self, arrays: dict[str, Array], get: Get) -> dict[str, Array]:
        return {name: get(self.part(name, arrays[name])) for name in self.inputs.operands}

    @property
    def _lists(self) -> dict[str, Any]:
        w, lists = self.inputs.workload, self.inputs.key_indices
        if lists is None:
            return {}
        own = lists[self.sequence, self.head // w.group, self.rows]
        return {"key_indices": own, "key_block": w.key_block or 1}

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
        scale = PENALTY_SCALE if self.inputs.workload.derivative == "penalty" else 1
        rows[:] = scale * self.inputs.normal(rows.shape)
        return grad_out

    def check_output(self, out: Array, get: Get) -> None:
        for sample in (self.first, self.last):
            error = np.abs(get(sample.part("q", out)) - sample.expected).max()
            self._require("the output", error, np.abs(sample.expected).max())

    def check_gradients(self, gradients: dict[str, Array], get: Get) -> None:
        grad_out = self.last.part("q", self.grad_out).astype(np.float64)
        found = self.last.parts(gradients, get)
        self._check_slopes("the gradient", found, lambda x: np.sum(grad_out * self.last.attend(x)))

    def check_tangent(self, tangent: Array, get: Get) -> None:
        """`tangent` is that of the output, where the operands have `Inputs.tangents`."""
        for sample in (self.first, self.last):
            direction = sample.parts(self.inputs.tangents, lambda x: x.astype(np.float64))
            expected = _slope(sample.attend, sample.operands(), direction, STEP)
            error = np.abs(get(sample.part("q", tangent)) - expected).max()
            self._require("the tangent", error, np.abs(expected).max())

    def check_penalty(self, first: dict[str, Array], second: dict[str, Array], get: Get) -> None:
        """`first` and `second` are the gradients that a step of `NumPy.penalty` returns."""
        weights, first = self.last.part("q", self.grad_out), self.last.parts(first, get)
        step = INNER_STEP / np.sqrt(sum(np.sum(x**2) for x in first.values()))

        def loss(operands: dict[str, Array]) -> Array:
            return np.sum(weights.astype(np.float64) * self.last.attend(operands) ** 2) / 2

        self._check_slopes("the gradient", first, loss)
        # The gradient of |g|^2 is twice the Hessian times g.
        found = self.last.parts(second, get)
        self._check_slopes(
            "the penalty's gradient", found, lambda x: 2 * _slope(loss, x, first, step)
        )

    def _check_slopes(self, what: str, gradients: dict[str, Array], loss: Loss) -> None:
        """Compares each gradient with the slope of `loss` in a random direction, and in its own.

        The first alone could miss any error by chance, and the second one that leaves a part out.
        """
        operands = self.last.operands()
        floor = 0.1 * np.linalg.norm(gradients["v"])  # with one key, only v has a gradient
        for name, gradient in gradients.items():
            norm = np.linalg.norm(gradient)
            random = np.random.default_rng(0).standard_normal(gradient.shape)
            for direction in random, gradient / (norm or 1):
                slope = _slope(loss, operands, {name: direction}, STEP)
                error = abs(np.sum(gradient * direction) - slope)
                self._require(f"{what} of {name}", error, norm + floor)

    def _require(self, what: str, error: Array, size: Array) -> None:
        if not error <= TOLERANCE[self.inputs.workload.dtype] * size:  # NaN fails too
            raise MismatchError(f"{what} is off by {error:.2g}, at a size of {size:.2g}")


def _slope(function: Loss, at: dict[str, Array], direction: dict[str, Array], step: float) -> Array:
    """A central difference."""
    ahead, behind = (
        function(at | {name: at[name] + h * x for name, x in direction.items()})
        for h in (step, -step)
    )
    return (ahead - behind) / (2 * step)
