"""The Triton kernels.

Each sweeps a range of tiles along two paths. The *quick* path takes the tiles that lie wholly
inside the band: it masks nothing, and folds the scale and the maximum into one multiply-add. The
*careful* path takes the tiles on the edges, and is right for any input. Where the quick path meets
what it cannot handle (a hidden NaN, a huge score), its result is dropped and the careful path
takes every tile.
"""
