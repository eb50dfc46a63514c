"""The fast path once more for Hopper, in Gluon, where the products overlap the softmax.

A program stays on its multiprocessor and takes job after job. One warp loads tiles by TMA, and two
warp groups each own `ROWS` rows of the result. These kernels have no safe path: they
raise an alarm instead, on which the general kernel that follows them redoes the work.
"""
