"""The two tangent passes under torch's forward mode, and how close their results have to be.

The wiring here is as thin as can be, so that the tangents reach the kernels as a test has placed
them. The oracle is the same program on unfused PyTorch in float64.
"""

import torch
from torch.autograd import forward_ad

from tests.behaviour.accuracy import FEW, _assert_within, _largest, _naming, _ulp
from tests.behaviour.cases import DIFFERENTIABLE
from tests.behaviour.draw import normal
from tests.behaviour.unfused import unfused
from tilewise.arrays import passes
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.problem.call import is_captured


def attend_with_tangents(place):
    """A stand-in for `Framework.attend`. Each tangent goes through `place` on its way.

    An input's tangent becomes NaN wherever the input is not finite, since that must be hidden.
    """

    def attend(framework, call, keep):
        inputs = {name: forward_ad.unpack_dual(x) for name, x in call.inputs.items()}
        tangents = {
            name: place((tangent + 0 * primal).detach())
            for name, (primal, tangent) in inputs.items()
            if tangent is not None
        }
        plain = call._replace(inputs={name: x.primal.detach() for name, x in inputs.items()})
        saved = passes.forward(TENSORS, plain, "all")
        saved.setdefault("unrounded", saved["out"])
        results = passes.forward_tangent(TENSORS, plain, saved, tangents)

        class Attention(torch.autograd.Function):
            forward = staticmethod(lambda ctx, *inputs: (saved["out"] + 0, saved["lse"] + 0))
            jvp = staticmethod(lambda ctx, *tangents: (results["out"], results["lse"]))

            @staticmethod
            def backward(ctx, *duals):
                upstream = {name: saved[name] for name in ("row_max", "row_sum", "unrounded")}
                moving = tangents | results
                for name, x in zip(("d_out", "d_lse"), duals, strict=True):
                    primal, tangent = forward_ad.unpack_dual(x)
                    upstream[name] = primal.contiguous()
                    moving |= {} if tangent is None else {name: place(tangent)}
                wanted = [
                    n for n, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed
                ]
                found = passes.backward_tangent(TENSORS, plain, upstream, moving, wanted)
                # A gradient itself matters only to a captured array that was computed from a leaf.
                gradients = {name: torch.zeros_like(x) for name, x in found.items()}
                if captured := list(filter(is_captured, wanted)):
                    gradients |= passes.backward(TENSORS, plain, upstream, captured)
                duals = {n: forward_ad.make_dual(gradients[n], x) for n, x in found.items()}
                return tuple(map(duals.get, inputs))

        return dict(zip(("out", "lse"), Attention.apply(*call.inputs.values()), strict=True))

    return attend


def check_tangents(backend, case, rng, moving=None, wanted=None, rules=None):
    """Checks the tangents of both results and of the `wanted` gradients; by default, of all.

    The tensors in `moving` have tangents, which may also name "d_out" and "d_lse".
    """
    dtype, learned = case.q.dtype, rules.learned if rules else {}
    tensors = {name: x for name, x in case.arguments.items() if name in DIFFERENTIABLE}
    tensors |= {name: x.to(dtype) for name, x in learned.items()}
    drawn = {}

    def draw(name, like):
        return drawn.setdefault(name, normal(rng, *like.shape, dtype=dtype)).to(like.dtype)

    def dual(name, x):
        moves = moving is None or name in moving
        return forward_ad.make_dual(x, draw(f"t_{name}", x)) if moves else x

    def tangents(function, convert):
        with forward_ad.dual_level():
            leaves = {n: convert(x).clone().requires_grad_() for n, x in tensors.items()}
            leaves = {
                n: x if wanted is None or n in wanted else x.detach() for n, x in leaves.items()
            }
            duals = {name: dual(name, x) for name, x in leaves.items()}
            bound = rules.bind({name: duals.pop(name) for name in learned}) if rules else {}
            out, lse = function(case.with_tensors(duals).with_options(**bound))
            results = {"out": out, "lse": lse}
            used = {name: x for name, x in results.items() if x.requires_grad}
            seeds = [dual(f"d_{name}", draw(f"d_{name}", x)) for name, x in used.items()]
            leaves = {f"d_{name}": x for name, x in leaves.items() if x.requires_grad}
            found = torch.autograd.grad(
                [*used.values()], [*leaves.values()], seeds, materialize_grads=True
            )
            results |= zip(leaves, found, strict=True)
            return {name: _tangent(x) for name, x in results.items()}

    def formula(case):
        return [case.select(x) for x in unfused(**case.arguments)]

    with _naming(case):
        actual = tangents(lambda case: case.poisoned().run(backend, rng), lambda x: x)
        exact = tangents(formula, torch.Tensor.double)
        rough = exact if dtype == torch.float64 else tangents(formula, lambda x: x)
        # A tangent that cancels to nearly nothing still carries the rounding of its terms.
        terms = FEW * max(map(_largest, exact.values()))
        for name, x in exact.items():
            if dtype == torch.float64:
                tolerance = 1e-12 * max(1, _largest(x)) + terms * torch.finfo(dtype).eps
            else:
                summed = terms * torch.finfo(torch.float32).eps
                tolerance = 3 * _largest(rough[name] - x) + FEW * _ulp(x, dtype) + summed
            _assert_within(f"the tangent of {name}", actual[name], x, tolerance)
    return actual


def _tangent(x):
    primal, tangent = forward_ad.unpack_dual(x)
    return (torch.zeros_like(primal) if tangent is None else tangent).detach()
