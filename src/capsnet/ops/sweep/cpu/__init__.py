"""Sweeps on the CPU. Samples lie along the vector lanes, so a block of samples runs the arithmetic of one."""
