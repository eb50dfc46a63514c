"""The CPU kernels. Read `forward` first; the other modules are its steps.

A *row* is one query of one head. The rows of a KV head interleave its query heads: row r is query
`r // group` of the group's head `r % group`. Rows lie along the lanes of a vector.

    strip   the rows of one vector
    block   the strips that a matmul keeps in registers
    panel   the blocks of one task, which share each packing of the keys
    tile    the keys whose scores against a block stay in L1
    chunk   the keys that are packed at a time, and stay in L2
    granule a few keys that a mask is tested for together

The modules also share these words:

    task    one panel against a range of keys, for one KV head; threads take tasks from a queue
    band    the keys that causal masks, windows and padding leave to a row: always one range
    word    what a matmul multiplies in one lane: a number, or a pair of bfloat16
    slot    a key's index in its chunk, whose slot 0 holds the key `origin`
    rank    a key's index in its tile, or under `key_indices` in its list

This code runs once, and is traced into machine code (see `cpu.simd`). A *traced* value is known
only when the kernel runs. A method whose docstring begins with "Gives" returns a function.
"""
