"""The Triton kernels.

Each sweeps a range of tiles on one of two paths. The *fast* path masks only the tiles on the edges
of the band, folds the scale and the maximum into one multiply-add, and lets a hidden NaN spread.
The *safe* path is right for any input. It is the only one for float32; in half precision it
redoes the work of a program whose fast result holds a NaN or rests on a huge score.
"""
