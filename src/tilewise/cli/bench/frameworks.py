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
