"""The program as a process of its own."""

import json
import os
import shlex
import signal
import subprocess
import sys
from itertools import takewhile

import pytest
from PIL import Image

from tests import tiny


def imported_by(*words):
    command = [sys.executable, "-X", "importtime", "-m", "capsnet", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_no_heavy_library():
    imported = imported_by("train", "--help")
    assert "cyclopts" in imported
    assert not imported & {"torch", "numpy", "numba", "matplotlib", "sklearn"}


@pytest.mark.slow
def test_one_prediction_imports_nothing_heavy_but_torch(tmp_path):
    Image.radial_gradient("L").resize((28, 28)).save(tmp_path / "a.png")
    imported = imported_by("predict", "pretrained:mnist", tmp_path / "a.png", "--no-invert", "--device", "cpu")
    assert "torch" in imported
    assert not imported & {"torch._dynamo", "sympy", "numba", "scipy", "pandas", "sklearn", "matplotlib"}
    assert "capsnet.data.formats.discovery" not in imported


@pytest.mark.slow
def test_training_does_not_import_torchs_compiler(bars_file, tmp_path):
    imported = imported_by("train", bars_file, "--out", tmp_path / "run", *tiny.FLAGS, "--epochs=1")
    assert "capsnet.training.run.optimizers" in imported
    assert not imported & {"torch._dynamo", "sympy"}


@pytest.mark.slow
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
        start = "".join(takewhile(lambda line: "Epoch" not in line, process.stderr))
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


@pytest.mark.slow
def test_no_models_outline_imports_torchs_compiler():
    script = """
import sys, capsnet
from capsnet.models.registry import outline_only
for name in set(capsnet.list_models()) - {"backbone", "linear"}:
    options = {"keypoints": 2} if name == "voting" else {}
    with outline_only():
        capsnet.create_model(name, input_shape=(1, 32, 32), num_classes=3, **options)
    assert not {"torch._dynamo", "sympy"} & set(sys.modules), name
"""
    subprocess.run([sys.executable, "-c", script], check=True)
