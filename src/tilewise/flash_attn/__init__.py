"""The interface of `flash_attn` 2.8, for torch tensors on any device that tilewise serves."""

import sys

from tilewise.flash_attn import bert_padding, flash_attn_interface, layers
from tilewise.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # of the interface: callers read it to learn which arguments there are
__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "layers",
]


def install() -> None:
    """Make `import flash_attn` and its submodules give this package, for the rest of the process.

    Raises:
        RuntimeError: if another `flash_attn` has been imported, since its users would keep it.
    """
    present = sys.modules.get("flash_attn")
    if present is not None and present is not sys.modules[__name__]:
        raise RuntimeError(f"install() must come before any import of flash_attn, got {present!r}")
    for module in (
        sys.modules[__name__],
        bert_padding,
        flash_attn_interface,
        layers,
        layers.rotary,
    ):
        sys.modules[module.__name__.removeprefix("tilewise.")] = module
