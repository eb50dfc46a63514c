"""The hardware that computes a `Product`: a module for each kind of multiplying instruction."""
