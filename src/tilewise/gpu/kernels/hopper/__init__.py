"""The fast path once more for Hopper, in Gluon, where the products overlap the softmax.

A program stays on its multiprocessor and takes job after job. A producer warp loads tiles by TMA,
and two consumer warp groups each own `ROWS` rows of the result.

These kernels have no safe path. They set a
redo flag instead, and the general kernel that follows them then does the work again.
"""
