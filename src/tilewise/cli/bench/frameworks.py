"""How NumPy, torch and JAX each take an array and run one step of a workload."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tilewise.cli.bench.arrays import Array, Attend, Step


class NumPy:
    """The interface of a framework, and its simplest case."""

    def put(self, x: Array) -> Array:
        return x

    def get(self, x: Array) -> Array:
        """A NumPy float64 copy."""
        return np.asarray(x).astype(np.float64)

    def forward(self, attend: Attend, operands: dict[str, Array]) -> Step:
        rest = dict(operands)
        return partial(attend, rest.pop("q"), rest.pop("k"), rest.pop("v"), **rest)

    def train(self, attend: Attend, operands: dict[str, Array], grad_out: Array) -> Step:
        raise TypeError("NumPy arrays have no gradients")

    def jvp(self, attend: Attend, operands: dict[str, Array], tangents: dict[str, Array]) -> Step:
        """A step returns the output and its tangent."""
        raise TypeError("NumPy arrays have no tangents")

    def penalty(self, attend: Attend, operands: dict[str, Array], weights: Array) -> Step:
        """A step returns `out`, the gradients of a loss, and those of their squared norm.

        The loss is `sum(weights * out**2) / 2`. So, as in a model, `d_out` depends on `out`.
        """
        raise TypeError("NumPy arrays have no gradients")


@dataclass
class Torch(NumPy):
    device: str = "cpu"

    def put(self, x: Array) -> Array:
        import torch

        bits = torch.from_numpy(x.view(f"i{x.itemsize}"))  # torch knows no ml_dtypes array
        return bits.view(getattr(torch, x.dtype.name)).to(self.device)

    def get(self, x: Array) -> Array:
        return x.detach().cpu().double().numpy()

    def train(self, attend: Attend, operands: dict[str, Array], grad_out: Array) -> Step:
        import torch

        leaves = [x.requires_grad_() for x in operands.values()]
        forward = self.forward(attend, operands)

        def step() -> tuple[Array, dict[str, Array]]:
            out = forward()
            return out, dict(zip(operands, torch.autograd.grad(out, leaves, grad_out), strict=True))

        return step

    def jvp(self, attend: Attend, operands: dict[str, Array], tangents: dict[str, Array]) -> Step:
        import torch

        return partial(
            torch.func.jvp, lambda x: self.forward(attend, x)(), (operands,), (tangents,)
        )

    def penalty(self, attend: Attend, operands: dict[str, Array], weights: Array) -> Step:
        from torch.autograd import grad

        leaves = [x.requires_grad_() for x in operands.values()]
        forward = self.forward(attend, operands)

        def step() -> tuple[Array, ...]:
            out = forward()
            first = grad(out, leaves, weights * out, create_graph=True)
            second = grad(first, leaves, [2 * x.detach() for x in first])
            return out, *(dict(zip(operands, x, strict=True)) for x in (first, second))

        return step


class Jax(NumPy):
    def put(self, x: Array) -> Array:
        import jax

        return jax.device_put(x, jax.devices("cpu")[0])

    def forward(self, attend: Attend, operands: dict[str, Array]) -> Step:
        import jax

        step = super().forward(jax.jit(attend), operands)
        return lambda: step().block_until_ready()

    def train(self, attend: Attend, operands: dict[str, Array], grad_out: Array) -> Step:
        import jax

        @jax.jit
        def step(operands: dict[str, Array], grad_out: Array) -> tuple[Array, dict[str, Array]]:
            out, pull = jax.vjp(lambda xs: NumPy().forward(attend, xs)(), operands)
            return out, pull(grad_out)[0]

        return lambda: jax.block_until_ready(step(operands, grad_out))  # type: ignore[no-untyped-call]

    def jvp(self, attend: Attend, operands: dict[str, Array], tangents: dict[str, Array]) -> Step:
        import jax

        step = jax.jit(partial(jax.jvp, lambda xs: NumPy().forward(attend, xs)()))
        return lambda: jax.block_until_ready(step((operands,), (tangents,)))  # type: ignore[no-untyped-call]

    def penalty(self, attend: Attend, operands: dict[str, Array], weights: Array) -> Step:
        import jax

        def penalty(operands: dict[str, Array], weights: Array) -> tuple[Array, Array]:
            out, pull = jax.vjp(lambda xs: NumPy().forward(attend, xs)(), operands)
            (first,) = pull(weights * out)
            return sum((x * x).sum() for x in first.values()), (out, first)

        gradient = jax.jit(jax.grad(penalty, has_aux=True))

        def step() -> tuple[Array, ...]:
            second, (out, first) = jax.block_until_ready(gradient(operands, weights))  # type: ignore[no-untyped-call]
            return out, first, second

        return step
