"""What a call means, checked once. Nothing here knows a framework or a device.

The formulas in `visibility`, `softmax`, `dropout` and `quantise` use only Python's operators, so
one definition serves NumPy, the CPU tracer and Triton. Any function that they need, such as `exp`
or `where`, is passed in as an argument. They must use no global and no closure.
"""
