"""The jobs that gpu.py runs, each in a process of its own. The last line that one prints is JSON."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Job = Callable[[], Any]
ROUNDS = 30


class Case(NamedTuple):
    title: str
    versions: tuple[str, ...] = ("plain", "compiled", "capsnet")


CASES = {
    "routing": Case("`dynamic` layer"),
    "large": Case("`dynamic` layer, 100 parents"),
    "em": Case("`em` layer"),
    "distance": Case("`distance` layer", ("plain", "capsnet")),
    "attention": Case("`attention` layer", ("plain", "capsnet")),
    "matrix": Case("`matrix` model", ("plain", "capsnet")),
    "step": Case("Training step of the 2017 model"),
}
TRAININGS = {  # the task, the score and the steps
    "small": ("classification", "accuracy", 300),
    "voting": ("detection", "recall", 150),
    "caps-unet": ("segmentation", "dice", 150),
}
STEPPED = {  # whose training steps are timed, and on what
    "small": "128 images of 28×28",
    "sabour": "128 images of 28×28",
    "pose": "128 images of 28×28",
    "framed-pose": "128 images of 28×28",
    "voting": "6 crops of 80×80",
    "caps-unet": "4 patches of 128×128",
    "unet": "2 patches of 96×96×96",
}


def make_job(name: str, version: str) -> Job:
    """A forward and a backward pass. It returns something for the versions to agree on."""
    import cases
    import measure
    import torch

    import capsnet

    if name in ("routing", "large", "step"):
        return measure.make_job(cases.COMPARED.get(name, cases.Case("", "routing", 128, parents=100)), version)
    torch.manual_seed(0)
    backend = "auto" if version == "capsnet" else "reference"
    if name == "matrix":
        model = capsnet.create_model(name, input_shape=(1, 28, 28), num_classes=10, backend=backend)
        x, forward = torch.rand(128, 1, 28, 28), lambda x: model(x).poses
    else:
        forward = model = capsnet.nn.CapsuleLinear(1152, 8, 10, 16, routing=name, backend=backend)
        x = capsnet.ops.squash(torch.randn(128, 1152, 8)).requires_grad_()
    forward, upstream = torch.compile(forward) if version == "compiled" else forward, torch.randn(128, 10, 16)

    def job() -> torch.Tensor:
        parents = forward(x)
        torch.autograd.grad(parents, [one for one in (x, *model.parameters()) if one.requires_grad], upstream)
        return parents.detach()

    return job


def speed(device: str, name: str) -> dict[str, dict[str, float]]:
    """Median seconds of each version, which take turns: launched from Python and, but for a step, as a CUDA graph."""
    import measure
    import torch

    torch.backends.cudnn.allow_tf32 = False
    if device != "cpu":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    with torch.device(device):  # which slows every call, so it ends before the timing
        jobs = {version: make_job(name, version) for version in CASES[name].versions}
    answers = {version: job() for version, job in jobs.items()}
    for version, found in answers.items():
        if not (error := (found - answers["capsnet"]).norm() / found.norm()) < 1e-3:
            raise SystemExit(f"{version} and capsnet disagree: the relative error is {error:.1e}")
    ways = {"from Python": jobs}
    if device != "cpu" and name != "step":
        ways["as a CUDA graph"] = {version: _captured(job) for version, job in jobs.items()}
    print("ready", flush=True)
    input()
    result = {}
    for way, versions in ways.items():
        rounds = [[measure.seconds(job) for job in versions.values()] for _ in range(ROUNDS if device != "cpu" else 1)]
        result[way] = dict(zip(versions, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return result


def _captured(job: Job) -> Job:
    import torch

    graph = torch.cuda.CUDAGraph()
    job()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        job()
    return lambda job=job: graph.replay()  # the job holds the tensors that the graph reads


def training(device: str, model: str) -> float:
    """On the built-in digits, or on the demo's drawn keys. The model is scored on the CPU, from its file."""
    import capsnet
    from capsnet.cli import demo

    task, score, steps = TRAININGS[model]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data: list[Any] = ["digits"] * 2
        if task == "detection":
            data = [folder / "train" / "labels.csv", folder / "new" / "labels.csv"]
            demo._write_scenes(folder / "train", range(2), keys=12)
            demo._write_scenes(folder / "new", range(2, 4), keys=8)
        elif task == "segmentation":
            data = [folder / "train", folder / "new"]
            demo._write_masks(data[0], range(10))
            demo._write_masks(data[1], range(10, 13))
        capsnet.train(data[0], folder / "run", model=model, steps=steps if device != "cpu" else 2, device=device)
        return capsnet.evaluate(capsnet.load(folder / "run", device="cpu"), data[1])[score]


def steps(device: str, model: str) -> dict[str, float]:
    """The seconds of a whole step of `train`, with its batch: replayed from graphs, and launched from Python."""
    import capsnet
    from capsnet.training.run import replay

    class Stopwatch(capsnet.Callback):
        def __init__(self) -> None:
            self.marks: list[tuple[int, float]] = []

        def on_step(self, step: int, loss: float) -> None:
            self.marks.append((step, time.perf_counter()))
            if len(self.marks) == 4:
                raise StopIteration

    def seconds() -> float:
        with suppress(StopIteration):
            capsnet.train(data, model=model, device=device, verbose=False, callbacks=[watch := Stopwatch()], **options)
        (first, start), (last, end) = watch.marks[1], watch.marks[-1]
        return (end - start) / (last - first)

    with tempfile.TemporaryDirectory() as folder:
        data, options = _stepped_on(model, Path(folder))
        seconds()  # which compiles
        print("ready", flush=True)
        input()
        replayed = seconds()
        replay._EAGER_CALLS = sys.maxsize
        return {"replayed": replayed, "launched": seconds()}


def _stepped_on(model: str, folder: Path) -> tuple[Any, dict[str, Any]]:
    import nibabel
    import numpy as np

    from capsnet.cli import demo

    rng = np.random.default_rng(0)
    if model == "voting":
        demo._write_scenes(folder, range(2), keys=12)
        return folder / "labels.csv", {"steps": 1000}
    if model == "caps-unet":
        demo._write_masks(folder, range(4))
        return folder, {"steps": 1000, "model_options": {"patch": (128, 128)}}
    if model == "unet":
        ball = np.linalg.norm(np.indices((128,) * 3) - 64.0, axis=0) < 30
        for part, values in (
            ("imagesTr", np.float32(ball + rng.normal(size=ball.shape))),
            ("labelsTr", np.uint8(ball)),
        ):
            (folder / part).mkdir()
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / part / "ball.nii")
        return folder, {"steps": 1000, "model_options": {"patch": (96, 96, 96)}}
    return (rng.integers(0, 256, (20_000, 28, 28), np.uint8), rng.integers(0, 10, 20_000)), {"batch_size": 128}


def machine(device: str) -> str:
    import torch
    import triton

    name = "CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    return f"{name}, PyTorch {torch.__version__}, Triton {triton.__version__}"


if __name__ == "__main__":
    print(
        json.dumps(
            {"speed": speed, "steps": steps, "training": training, "machine": machine}[sys.argv[1]](*sys.argv[2:])
        )
    )
