"""Sweeps on NVIDIA cards. A program holds one child's votes for a few samples in registers, as (samples, J, E)."""
