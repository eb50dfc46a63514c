"""JAX arrays. `framework` is where a call arrives."""
