"""Element types, by the name that NumPy, torch and JAX all give them."""

HALVES = ("bfloat16", "float16")
FLOATS = ("float64", "float32", *HALVES)
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))

# The types of a quantised cache, each with the magnitude at which it saturates.
QUANTISED = {"int8": 127.0, "float8_e4m3fn": 448.0}


def cache_dtypes(dtype: str) -> tuple[str, ...]:
    """The types that a cache may have under queries of `dtype`, with that one first."""
    return (dtype, *(HALVES if dtype == "float32" else ()), *QUANTISED)


def accumulator(dtype: str) -> str:
    """The type in which scores, sums and the lse are held for inputs of `dtype`."""
    return "float64" if dtype == "float64" else "float32"
