"""NumPy, torch and JAX: describe an array, allocate one, and hook into autodiff."""
