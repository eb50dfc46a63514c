"""The Triton kernels.

Each sweeps a range of tiles on one of two paths. The *quick* path masks only the tiles on the edges
of the band, folds the scale and the maximum into one multiply-add, and lets a hidden NaN spread.
The *careful* path is right for any input. It is the only one for float32; in half precision it
redoes the work of a program whose quick result holds a NaN or rests on a huge score.
"""
