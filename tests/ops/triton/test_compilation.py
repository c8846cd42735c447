"""Every kernel compiles for the A100 and the H100, and fits them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"normalise", "sum_votes", "squash_forward", "squash_backward", "children_backward", "weight_backward"}
SHARED_BYTES = 99 * 1024  # for one program, on the least of the cards served (compute capability 8.6 and 8.9)


def report(*arguments):
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compiler_report.py"), "--passes=2", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_BYTES, kernel
        assert kernel["tensor_cores"] or kernel["kernel"].startswith(("squash", "normalise")), kernel
        assert not kernel["atomics"], kernel
    return kernels


@pytest.mark.parametrize("arguments", [("80",), ("90", "--tf32", "--detach")], ids=" ".join)
def test_the_2017_layer_stays_in_registers(arguments):
    assert [kernel for kernel in report(*arguments) if kernel["spilled_bytes"]] == []


def test_wide_children_all_but_stay_in_registers():
    kernels = report("80", "--child-dim=256", "--passes=1", "--prior")
    assert max(kernel["spilled_bytes"] for kernel in kernels) <= 64
