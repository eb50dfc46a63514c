"""The back end for NVIDIA GPUs. This level runs on the host; `kernels` runs on the device."""

from tilewise.requirements import require

require("triton")
