"""Exact attention, a tile at a time."""
