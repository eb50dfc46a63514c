"""The oldest versions of the optional dependencies that tilewise works with."""

import importlib
import re

# A test keeps these equal to the bounds in pyproject.toml.
OLDEST = {"torch": (2, 11), "jax": (0, 10), "transformers": (5, 17), "triton": (3, 6)}


def require(name: str) -> None:
    """Import an optional dependency, and raise an `ImportError` if it is too old.

    Call it before importing anything from inside that dependency, which an old version may lack.

    >>> require("torch")
    """
    found = importlib.import_module(name).__version__
    if tuple(int(number) for number in re.findall(r"\d+", found)[:2]) < OLDEST[name]:
        oldest = ".".join(map(str, OLDEST[name]))
        raise ImportError(
            f"tilewise needs {name} {oldest} or later but found {found}; "
            f'upgrade it with pip install "{name}>={oldest}"',
            name=name,
        )
