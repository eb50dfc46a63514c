"""The CPU kernels. Read `forward` first; the other modules are its steps.

A *row* is one query of one head. The rows of a KV head interleave its query heads: row r is query
`r // group` of the group's head `r % group`. Rows lie along the lanes of a vector.

    strip   the rows of one vector
    block   the strips that a matmul keeps in registers
    panel   the blocks of one task, which share each packing of the keys
    tile    the keys whose scores against a block stay in L1
    chunk   the keys that are packed at a time, and stay in L2
    granule the keys that a mask is decided for together
"""
