"""Kernels for the CPU, and what they need to run. Importing this package does not import numba."""
