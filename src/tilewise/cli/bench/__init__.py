"""`tilewise bench`: times tilewise beside each installed peer.

A *workload* describes an attention call, and a *peer* is another library that can compute it. Each
library has a column in the table, and may have several *forms*, or ways to write the call. A
*contender* is one form of one library. In each *round*, every contender gets a *turn* of timed
calls. A *limit* is the hardware's measured rate of arithmetic or of reading memory.
"""

from tilewise.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
