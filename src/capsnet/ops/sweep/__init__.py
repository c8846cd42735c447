"""Sweeps: sums over a layer's children of any formula of their votes, with neither votes nor couplings stored.

`formula` has the expressions and their reference, `derivative` differentiates them, `schedule` orders their
evaluation, and `cpu` and `triton` write a kernel for them. `function` joins these to autograd.
"""
