"""Kernels for the CPU, and what they need to run. Importing this package does not import numba."""

import os

JIT_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")  # kernels cannot run as plain Python
