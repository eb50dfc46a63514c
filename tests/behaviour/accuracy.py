"""How close a result has to be.

In float64: within 1e-12 of the oracle, plus 16 units in the last place of the largest score. In
other dtypes: twice the error of unfused PyTorch in that dtype, or three times for a gradient, plus
a few units in the last place.
"""

import contextlib

import numpy as np
import torch

from tests.behaviour.cases import DIFFERENTIABLE
from tests.behaviour.draw import normal
from tests.behaviour.unfused import unfused
from tilewise.reference import dense

FEW = 4


def check_forward(backend, case, rng):
    """Runs a case, with NaN wherever that must not matter, and checks `out` and `lse`."""
    with _naming(case):
        results = case.poisoned().run(backend, rng)
        assert [x.dtype for x in results] == [case.q.dtype, _wide(case.q.dtype)]
        check_results(case, results)


def check_results(case, results):
    exact = [case.select(torch.from_numpy(x)) for x in dense(**case.arguments)]
    if case.q.dtype == torch.float64:
        tolerances = [_float64_tolerance(case, exact[1])] * 2
    else:
        rough = [case.select(x) for x in unfused(**case.arguments)]
        tolerances = [
            2 * _largest(y - x) + FEW * _ulp(x, case.q.dtype)
            for x, y in zip(exact, rough, strict=True)
        ]
    for name, *compared in zip(("out", "lse"), results, exact, tolerances, strict=True):
        _assert_within(name, *compared)


def check_gradients(backend, case, rng, wanted=DIFFERENTIABLE, sources=("out", "lse")):
    """Holds the gradients of the `wanted` tensors, from random ones of `sources`, to the rule."""
    dtype, upstream = case.q.dtype, {}

    def gradients(function, case):
        leaves = {n: x.clone().requires_grad_() for n, x in case.arguments.items() if n in wanted}
        results = dict(zip(("out", "lse"), function(case.with_tensors(leaves)), strict=True))
        outputs = {name: results[name] for name in sources if results[name].requires_grad}
        seeds = [
            upstream.setdefault(name, normal(rng, *x.shape, dtype=dtype)).to(x.dtype)
            for name, x in outputs.items()
        ]
        found = torch.autograd.grad(
            [*outputs.values()], [*leaves.values()], seeds, materialize_grads=True
        )
        return dict(zip(leaves, found, strict=True))

    def formula(case):
        return [case.select(x) for x in unfused(**case.arguments)]

    with _naming(case):
        actual = gradients(lambda case: case.poisoned().run(backend, rng), case)
        wide = {name: x.double() for name, x in case.arguments.items() if name in DIFFERENTIABLE}
        exact = gradients(formula, case.with_tensors(wide))
        # A gradient that cancels to nearly nothing still carries the rounding of its terms.
        terms = FEW * max((_largest(x) for n, x in exact.items() if n != "alibi_slopes"), default=0)

        rough = exact if dtype == torch.float64 else gradients(formula, case)
        errors = {name: _largest(rough[name] - x) for name, x in exact.items()}
        if "alibi_slopes" in actual and dtype != torch.float64:
            # This gradient may be one number, in which PyTorch's errors can cancel by luck. So
            # also take the size to expect of their sum, from the error of each row's share.
            shares = [
                gradients(formula, _slope_per_row(c)) for c in (case, case.with_tensors(wide))
            ]
            squares = (shares[0]["alibi_slopes"] - shares[1]["alibi_slopes"]).square().sum((2, 3))
            expected = _largest(squares.sum_to_size(actual["alibi_slopes"].shape).sqrt())
            errors["alibi_slopes"] = max(errors["alibi_slopes"], expected)
        for name, x in exact.items():
            if dtype == torch.float64:
                tolerance = 1e-12 * max(1, _largest(x)) + terms * torch.finfo(dtype).eps
            else:
                summed = terms * torch.finfo(torch.float32).eps
                tolerance = 3 * errors[name] + FEW * _ulp(x, dtype) + summed
            _assert_within(f"the gradient of {name}", actual[name], x, tolerance)


def _slope_per_row(case):
    rows = (max(len(case.q), len(case.k)), *case.q.shape[1:3], 1)
    return case.with_options(
        alibi_slopes=case.options["alibi_slopes"][..., None, None].expand(rows)
    )


def _float64_tolerance(case, lse):
    products = case.q @ case.k.repeat_interleave(case.q.shape[1] // case.k.shape[1], dim=1).mT
    scale = abs(case.options.get("scale", case.q.shape[-1] ** -0.5))
    return 1e-12 + 16 * np.spacing(max(scale * _largest(products), _largest(lse)))


def _assert_within(name, result, exact, tolerance):
    torch.testing.assert_close(
        result.double(), exact, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}"
    )


def _largest(x):
    finite = x[x.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def _ulp(x, dtype):
    """One unit in the last place of the largest entry."""
    return torch.finfo(dtype).eps * 2.0 ** np.floor(
        np.log2(max(_largest(x), torch.finfo(dtype).tiny))
    )


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


@contextlib.contextmanager
def _naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(repr(case))
        raise
