"""The kernels' gradients, against torch's autograd on the composite back end in float64."""

from typing import Any

import torch

from tilewise.cli.check.variants import TOLERANCES, VARIANTS, Inputs, Record, Trial, tensor

NAMES = "causal, over a prefix", "packed sequences", "all combined, with dropout", "rules"
DIFFERENTIATED = "q", "k", "v", "bias", "sinks", "table"


def check(variant: str, dtype: str, device: str, seed: int) -> Record:
    """The error is the largest of any gradient, as a share of that gradient's largest entry."""
    inputs = Inputs(seed, dtype)
    trial = VARIANTS[variant](inputs)
    arguments = {name: tensor(x, device) for name, x in trial.arrays.items()}
    d_out = tensor(inputs.normal(*trial.expected[0].shape), device)
    gradients = _gradients(trial, arguments, d_out)
    wide = {name: x.double() if x.is_floating_point() else x for name, x in arguments.items()}
    expected = _gradients(trial, wide | {"backend": "composite"}, d_out.double())
    errors = [(gradients[name] - x).abs().max() / x.abs().max() for name, x in expected.items()]
    error = torch.stack(errors).max().item()
    tolerance = TOLERANCES[dtype] + 4 * torch.finfo(d_out.dtype).eps
    return {
        "variant": variant,
        "dtype": dtype,
        "shapes": {name: tuple(x.shape) for name, x in gradients.items()},
        "error": error,
        "tolerance": tolerance,
        "ok": error <= tolerance,
    }


def _gradients(trial: Trial, arguments: dict[str, Any], d_out: Any) -> dict[str, torch.Tensor]:
    leaves = {n: x.detach().requires_grad_() for n, x in arguments.items() if n in DIFFERENTIATED}
    out = trial.function(**trial.arguments | arguments | leaves)
    return dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], d_out), strict=True))
