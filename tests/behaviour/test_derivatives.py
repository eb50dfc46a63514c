"""Tangents and second derivatives through the public functions, in less than double precision."""

import numpy as np
import pytest
import torch

from tests.behaviour.accuracy import FEW, _assert_within, _largest, _naming, _ulp
from tests.behaviour.backend import Backend
from tests.behaviour.cases import DIFFERENTIABLE
from tests.behaviour.draw import Structure, dense_case, normal, packed_case
from tests.behaviour.unfused import unfused
from tilewise.composite import attention


def derivatives(function, tensors, vectors):
    """The tangents of both results, a double backward, and the gradient of a JVP."""
    leaves = [x.clone().requires_grad_() for x in tensors]
    directions = [t.to(x.dtype) for x, t in zip(leaves, vectors, strict=False)]
    results, tangents = torch.func.jvp(function, tuple(leaves), tuple(directions))
    seeds = [g.to(x.dtype) for x, g in zip(results, vectors[len(leaves) :], strict=True)]
    gradient_of_jvp = torch.autograd.grad(tangents, leaves, seeds, materialize_grads=True)

    seeds = [x.clone().requires_grad_() for x in seeds]
    first = torch.autograd.grad(function(*leaves), leaves, seeds, create_graph=True)
    second = torch.autograd.grad(first, leaves + seeds, directions, materialize_grads=True)
    return [x.detach() for x in (*tangents, *gradient_of_jvp, *second)]


@pytest.mark.parametrize("name", ["cpu", "composite"])
@pytest.mark.parametrize(
    ("draw", "structure"),
    [
        (dense_case, Structure(torch.float32, 64, 64)),
        (packed_case, Structure(torch.bfloat16, 33, 17, ("softcap",))),
    ],
    ids=["float32", "bfloat16"],
)
def test_the_error_is_at_most_three_times_that_of_unfused_pytorch(
    name, draw, structure, monkeypatch
):
    monkeypatch.setattr(attention, "BLOCK_PAIRS", 2**14)  # so that a case has several blocks
    monkeypatch.setattr(Backend, "place", lambda self, x, rng: x)  # each layout compiles anew
    backend, dtype = Backend(name), structure.dtype
    for rng in Backend("composite").generators(8, "derivatives", structure):
        case = draw(rng, structure, Backend("cpu"))
        tensors = {n: x for n, x in case.arguments.items() if n in DIFFERENTIABLE}

        def ours(*given, case=case, names=(*tensors,)):
            case = case.with_tensors(dict(zip(names, given, strict=True)))
            return tuple(case.poisoned().run(backend, np.random.default_rng(0)))

        def formula(*given, case=case, names=(*tensors,)):
            arguments = case.arguments | dict(zip(names, given, strict=True))
            return tuple(map(case.select, unfused(**arguments)))

        narrow = [*tensors.values()]
        vectors = [normal(rng, *x.shape, dtype=dtype) for x in (*narrow, *formula(*narrow))]
        with _naming(case):
            actual, rough = (derivatives(function, narrow, vectors) for function in (ours, formula))
            exact = derivatives(formula, [x.double() for x in narrow], vectors)
            # A result that cancels to nearly nothing still carries the rounding of its terms.
            summed = FEW * max(map(_largest, exact)) * torch.finfo(torch.float32).eps
            for i, (x, y, z) in enumerate(zip(actual, rough, exact, strict=True)):
                tolerance = 3 * _largest(y - z) + FEW * _ulp(z, dtype) + summed
                _assert_within(f"result {i}", x, z, tolerance)
