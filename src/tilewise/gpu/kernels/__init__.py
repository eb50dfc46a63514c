"""The Triton kernels.

Each sweeps a range of tiles on one of two paths. The *fast* path masks only the tiles on the edges
of the band, and folds the scale and the maximum into one multiply-add. A hidden NaN spreads on it,
and a huge score makes it inexact. The *safe* path is right for any input. It is the only path for
float32. In half precision, a program that suspects its fast result starts again on the safe path.

The *band* of a query is the range of keys that causal masks, windows and padding leave to it. A
*program* is one instance of a kernel, as in Triton. It does one or more *jobs*, in each of which it
*owns* a tile of the result and loops over a *sweep* of the other side's tiles. These kernels are
the *general* ones, which run on any chip; those in `hopper` are faster where they apply.
"""
