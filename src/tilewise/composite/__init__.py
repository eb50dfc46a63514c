"""The composite back end: attention from a framework's own operations, by blocks of queries.

It serves what no kernel can: other devices, derivatives beyond the first reverse one, and graphs
that must run without tilewise. It has no formula of its own: those are in `problem` and `rules`.
Read `attention` first.
"""
