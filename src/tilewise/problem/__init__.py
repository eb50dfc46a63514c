"""What a call means, checked once. Nothing here knows a framework or a device.

The rules (in `visibility`, `scores`, `softmax`, `dropout` and `quantise`) are plain functions of
operators, so one definition serves NumPy, the CPU tracer and Triton. Whatever is no operator comes
in as an argument, and a rule uses no global, closure or other function of its own accord.
"""
