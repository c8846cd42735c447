"""Routing by agreement on the CPU. `launch` chooses between `swept` and `stored`, whose `kernels` load numba.

All that passes from one pass to the next is (B, J, E), because the logits of a pass are prior + û · total, where the
total is the sum of the parents of the passes before.
"""
