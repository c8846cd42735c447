"""What the CPU kernels share. There are two ways to write one, and both run on `threads` and use `buffers`.

A kernel that serves every shape is a Python function for numba: see `kernels`, `simd` and `algebra`. These take a
second to load, so import them late. One that is made for a shape or a formula is written out by `emitter`.
"""
