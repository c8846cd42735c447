"""The program as a process of its own."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests import tiny


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "capsnet", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"torch", "numpy", "numba", "matplotlib", "sklearn"}


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_devices_stop_on_ctrl_c_and_print_the_command_that_resumes(bars_file, tmp_path, capsnet_command):
    words = ["train", str(bars_file), "--out", str(tmp_path / "my run"), *tiny.FLAGS, "--epochs", "24", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "capsnet", *words, "--devices", "2"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    ) as process:
        start = "".join(iter(lambda: (line := process.stderr.readline()) * ("Epoch" not in line), ""))
        process.send_signal(signal.SIGINT)
        output, remarks = process.communicate(timeout=300)
    assert start.count("2 processes") == 1
    assert (process.returncode, output) == (1, "")
    assert "Traceback" not in remarks
    assert remarks.count("Stopped and saved") == 1
    assert shlex.split(remarks.splitlines()[-1]) == ["capsnet", *words, "--devices", "2", "--resume"]
    status, output, remarks = capsnet_command(*words, "--resume")
    assert (status, json.loads(output)["epochs"]) == (0, 24)
    assert "Resuming at step" in remarks
