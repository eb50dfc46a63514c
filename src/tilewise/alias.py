"""Makes one of tilewise's drop-ins importable under the name of the package that it replaces."""

import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any


def install_alias(name: str, submodules: tuple[str, ...]) -> None:
    """Make `import name` give `tilewise.name`, and likewise for its imported `submodules`."""
    package, present = f"tilewise.{name}", sys.modules.get(name)
    if present is not None and present is not sys.modules[package]:
        raise RuntimeError(f"install() must come before any import of {name}, got {present!r}")
    for module in (name, *(f"{name}.{submodule}" for submodule in submodules)):
        sys.modules[module] = sys.modules[f"tilewise.{module}"]
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
    _FINDER.providers[package] = _Provider(name)
    # Some versions of transformers list the distributions once, as they are imported.
    probes = sys.modules.get("transformers.utils.import_utils")
    getattr(probes, "PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault(name, [package])


class _Provider(Distribution):
    """Tells `importlib.metadata` which distribution provides the module.

    Libraries assume that some distribution provides each module that they can import. This one does
    not have the original's name, so that they do not count on the parts that the drop-in lacks.
    """

    def __init__(self, module: str) -> None:
        self.module = module

    def read_text(self, filename: str) -> str | None:
        package = f"tilewise.{self.module}"
        metadata = f"Name: {package}\nVersion: {sys.modules[package].__version__}\n"
        return {"METADATA": metadata, "top_level.txt": f"{self.module}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / self.module / path


class _Finder(DistributionFinder):
    def __init__(self) -> None:
        self.providers: dict[str, _Provider] = {}

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        return (found for name, found in self.providers.items() if wanted in (None, name))


_FINDER = _Finder()
