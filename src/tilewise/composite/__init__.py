"""The composite back end: attention from a framework's own operations, by blocks of queries.

It computes what no kernel can: calls on other devices, derivatives that have no kernel, and graphs
that must run without tilewise. It reuses the formulas in `problem` and `rules`. Start reading at
`attention.py`.
"""
