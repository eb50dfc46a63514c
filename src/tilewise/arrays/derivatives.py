"""Derivatives of every order, for torch and JAX alike.

Let `f(x)` be attention, from its differentiable inputs to `out` and `lse`. Each derivative of `f`
is linear in some *vectors*: any number of directions `t`, which are shaped like inputs, and at most
one cotangent `g`, which is shaped like outputs.

    vectors      wanted   result                     served by
    g            inputs   the gradient, `g f'`       the backward kernel
    t            outputs  the tangent, `f' t`        the forward tangent kernel, on the CPU
    g, t         inputs   `g f'' t`                  the backward tangent kernel, on the CPU
    any others   either   `g f''' t t`, and so on    the composite back end

The order of the vectors does not matter, so a derivative of one of these is a sum of more of them.
`tangents_of` and `cotangents_of` list those terms, and a framework only has to run each term.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Self

from tilewise.arrays import passes
from tilewise.arrays.framework import Eager
from tilewise.arrays.plans import announce
from tilewise.problem.call import Arrays, Call, Options

SAVED = ("row_max", "row_sum", "unrounded")  # what every derivative needs of the forward pass
MOVING = ("out", "lse")  # the outputs that have derivatives
# The backward tangent kernel also reads these tangents, which save it a sweep over the keys.
_SAVED_TANGENTS = {"unrounded_tangent": "unrounded", "lse_tangent": "lse"}

Vectors = tuple[Arrays, ...]  # an array that a vector leaves out is zero


class Derivative(NamedTuple):
    """One line of the table above. With no vectors, it is the forward pass."""

    vectors: Vectors
    wanted: tuple[str, ...]  # the names of its results: all inputs, or all outputs
    saved: Arrays  # these follow from the inputs and the vectors, so they are never differentiated

    @property
    def cotangent(self) -> Arrays | None:
        for vector in self.vectors:
            if _are_outputs(vector):
                return vector
        return None

    @property
    def directions(self) -> list[Arrays]:
        return [vector for vector in self.vectors if not _are_outputs(vector)]

    def flatten(self) -> Arrays:
        """The vectors' arrays, under names such as "1:q", and then the saved ones."""
        return flatten(self.vectors) | self.saved

    @classmethod
    def unflatten(cls, arrays: Arrays, wanted: Iterable[str]) -> Self:
        """The inverse of `flatten`. It ignores a call's own arrays."""
        saved = {name: arrays[name] for name in (*SAVED, *_SAVED_TANGENTS) if name in arrays}
        vectors: dict[str, Arrays] = {}
        for name, x in arrays.items():
            if ":" in name:
                place, own_name = name.split(":")
                vectors.setdefault(place, {})[own_name] = x
        return cls(tuple(vectors[x] for x in sorted(vectors, key=int)), tuple(wanted), saved)

    def describe(self) -> str:
        """For the log."""
        if len(self.vectors) == 1:
            return "a forward-mode derivative" if self.directions else "a gradient"
        return f"a derivative of order {len(self.vectors)}"


def flatten(vectors: Vectors) -> Arrays:
    return {f"{i}:{name}": x for i, vector in enumerate(vectors) for name, x in vector.items()}


def _are_outputs(names: Collection[str]) -> bool:
    return "out" in names or "lse" in names


class Terms:
    """The derivatives of one call, each computed by `run`. They share tangents where they can.

    `rounded` says whether `out` is narrower than its accumulator, and `fused` whether the tangent
    kernels may serve the call.
    """

    def __init__(
        self, run: Callable[[Derivative], Arrays], saved: Arrays, rounded: bool, fused: bool
    ) -> None:
        self._run, self._saved, self._fused = run, {name: saved[name] for name in SAVED}, fused
        self._tangent_names = (*MOVING, "unrounded") if rounded and fused else MOVING
        self._tangents: list[tuple[Arrays, Arrays]] = []

    def remember(self, direction: Arrays, tangents: Arrays) -> None:
        """Note that the outputs' tangents in this direction have been computed."""
        self._tangents.append((direction, tangents))

    def tangents_of(self, derivative: Derivative, moved: Arrays) -> Arrays:
        """Forward mode: how its results change, given the tangents of inputs and flat vectors."""
        vectors, wanted, _ = derivative
        terms = [self._term((*vectors, _of_inputs(moved)), wanted)]
        for i in range(len(vectors)):
            terms.append(self._term(_with(vectors, i, _of_vector(i, moved)), wanted))
        total: Arrays = {}
        for term in terms:
            total |= {name: total[name] + x if name in total else x for name, x in term.items()}
        return {name: total[name] for name in wanted if name in total and name != "unrounded"}

    def cotangents_of(self, derivative: Derivative, upstream: Arrays, needed: Arrays) -> Arrays:
        """Reverse mode: the gradients of the `needed` inputs and flat vectors."""
        vectors = derivative.vectors
        gradients = self._term((*vectors, upstream), tuple(_of_inputs(needed)))
        for i in range(len(vectors)):
            term = self._term(_with(vectors, i, upstream), tuple(_of_vector(i, needed)))
            gradients = gradients | {f"{i}:{name}": x for name, x in term.items()}
        return {name: x for name, x in gradients.items() if name in needed}

    def _term(self, vectors: Vectors, wanted: tuple[str, ...]) -> Arrays:
        if not wanted or not all(vectors):
            return {}
        derivative = Derivative(vectors, wanted, self._saved)
        directions = derivative.directions
        if len(directions) == 1 and derivative.cotangent is None:
            return self._tangent(directions[0])
        if len(directions) == 1 and self._fused:
            tangents = self._tangent(directions[0])
            extra = {x: tangents.get(name, tangents["out"]) for x, name in _SAVED_TANGENTS.items()}
            return self._run(derivative._replace(saved=self._saved | extra))
        outputs = tuple(name for name in MOVING if name in wanted)
        return self._run(derivative._replace(wanted=outputs or wanted))

    def _tangent(self, direction: Arrays) -> Arrays:
        for known, tangents in self._tangents:
            if known is direction:
                return tangents
        tangents = self._run(Derivative((direction,), self._tangent_names, self._saved))
        self.remember(direction, tangents)
        return tangents


def _of_inputs(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if ":" not in name}


def _of_vector(i: int, arrays: Arrays) -> Arrays:
    return {name.split(":")[1]: x for name, x in arrays.items() if name.startswith(f"{i}:")}


def _with(vectors: Vectors, i: int, vector: Arrays) -> Vectors:
    return (*vectors[:i], vector, *vectors[i + 1 :])


def has_tangent_kernels(options: Options) -> bool:
    """Whether the tangent kernels serve this call, provided that its arrays are on the CPU."""
    return options.backend in (None, "cpu") and options.kind in ("dense", "packed")


def has_kernel(derivative: Derivative, fused: bool) -> bool:
    """Whether `run_kernel` can compute this, for a call whose forward pass a kernel serves."""
    return len(derivative.directions) <= (1 if fused else 0)


def run_kernel(
    framework: Eager, call: Call, derivative: Derivative, into: Arrays | None = None
) -> Arrays:
    """The results, also written `into` arrays if those are given.

    The saved arrays and the cotangent must be contiguous, as `passes.backward` says.
    """
    vectors, wanted, saved = derivative
    upstream, cotangent = {name: saved[name] for name in SAVED}, derivative.cotangent
    if cotangent is not None:
        for name, x in cotangent.items():
            upstream[f"d_{name}"] = x
        if "out" not in cotangent:
            zeros = framework.namespace.zeros_like(saved["unrounded"])
            upstream["d_out"] = framework.cast(zeros, framework.spec(call.inputs["q"]).dtype)
    if cotangent is not None and len(vectors) == 1:
        return passes.backward(framework, call, upstream, wanted, into=into)

    announce("cpu", derivative.describe())
    (tangents,) = derivative.directions
    if cotangent is None:
        results = passes.forward_tangent(framework, call, upstream, tangents)
    else:
        tangents = tangents | {name: saved[x] for x, name in _SAVED_TANGENTS.items()}
        results = passes.backward_tangent(framework, call, upstream, tangents, wanted)
    for name, x in (into or {}).items():
        x[...] = results[name]
    return {name: results[name] for name in wanted}
