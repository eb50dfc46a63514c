"""The Triton kernels.

Each sweeps a range of tiles on one of two paths. The *fast* path masks only the tiles on the edges
of the band, and folds the scale and the maximum into one multiply-add. A hidden NaN spreads on it,
and a huge score makes it inexact. The *safe* path is right for any input. It is the only path for
float32. In half precision, a program that suspects its fast result starts again on the safe path.
"""
