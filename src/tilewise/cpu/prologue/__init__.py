"""The generated code that runs before the kernels: it checks a call's indices and schedules it.

It is compiled once in a process, because all that it knows of a structure comes as data. Read
`main` first.
"""
