"""torch tensors. Importing this package registers tilewise's operators with torch."""

from tilewise.requirements import require

require("torch")

from tilewise.arrays.torch import autograd, operators, vmap  # noqa: E402, F401
