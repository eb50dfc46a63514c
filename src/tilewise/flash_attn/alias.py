"""Answering to the name `flash_attn`."""

import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

_PACKAGE = "tilewise.flash_attn"
_SUBMODULES = ("", ".bert_padding", ".flash_attn_interface", ".layers", ".layers.rotary")


def install() -> None:
    """Make `import flash_attn` and its submodules give this package, for the rest of the process.

    Raises:
        RuntimeError: if another `flash_attn` has been imported, since its users would keep it.
    """
    present = sys.modules.get("flash_attn")
    if present is not None and present is not sys.modules[_PACKAGE]:
        raise RuntimeError(f"install() must come before any import of flash_attn, got {present!r}")
    for suffix in _SUBMODULES:
        sys.modules[f"flash_attn{suffix}"] = sys.modules[_PACKAGE + suffix]
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
    # Some versions of transformers list the distributions once, as they are imported.
    probes = sys.modules.get("transformers.utils.import_utils")
    getattr(probes, "PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault("flash_attn", [_PACKAGE])


class _Provider(Distribution):
    """Tells `importlib.metadata` who provides `flash_attn`.

    Libraries assume that somebody provides a module that they can import. The name is not the
    original's, so that they do not count on its CUDA extensions.
    """

    def read_text(self, filename: str) -> str | None:
        metadata = f"Name: {_PACKAGE}\nVersion: {sys.modules[_PACKAGE].__version__}\n"
        return {"METADATA": metadata, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        if getattr(context, "name", None) in (None, _PACKAGE):
            yield _Provider()


_FINDER = _Finder()
