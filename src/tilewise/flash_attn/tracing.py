"""What the functions need to know of torch's tracers."""

import torch


def is_recording() -> bool:
    """Whether this call is being exported or traced, so Python will not see later inputs.

    In torch 2.11, the public `torch.compiler.is_exporting` is also true under `torch.compile`.
    """
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
