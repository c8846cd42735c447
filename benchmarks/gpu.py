"""All to find out on a new card: the GPU tests, a short training of each task, and the speed of kernels and steps.

    python benchmarks/gpu.py                  # writes build/benchmarks/gpu/, and the tables of docs/gpu.md
    python benchmarks/gpu.py speed --cases em # a part; the page is left alone

It needs no download. The tests, the trainings and all compilation run side by side, in processes of their own. When
those are done, each case is timed alone. It ends with an error if any part has failed, and each part leaves a log.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import report
from gpu_jobs import CASES, STEPPED, TRAININGS

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("tests", "training", "speed", "steps")
TESTS = [
    *("tests/ops/routing/test_triton.py", "tests/ops/routing/test_card.py", "tests/ops/local", "tests/ops/sweep"),
    *("tests/routing/test_fused.py", "tests/inference/test_devices.py", "tests/ops/test_squash.py"),
    *("tests/training/test_replay.py", "-k", "not compile_and_fit and not cpu"),
]


def start(folder: Path, name: str, *arguments: str, log_output: bool = False) -> subprocess.Popen[str]:
    with (folder / f"{name}.log").open("w") as log:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log if log_output else subprocess.PIPE}
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stderr=log, text=True, **pipes)


def answer(process: subprocess.Popen[str]) -> Any:
    """What a job found, or None if it failed."""
    output, _ = process.communicate("\n")
    return None if process.returncode else json.loads(output.splitlines()[-1])


def speed_table(results: dict[str, Any]) -> str:
    header = ["Case", "Launched", "Plain, ms", "`torch.compile`, ms", "capsnet, ms", "Over plain", "Over compiled"]
    rows = []
    for name, result in results.items():
        for launched, seconds in (result or {"failed": {}}).items():
            times = [f"{1e3 * seconds[x]:.2f}" if x in seconds else "–" for x in ("plain", "compiled", "capsnet")]
            ratios = [f"{seconds[x] / seconds['capsnet']:.1f}" if x in seconds else "–" for x in ("plain", "compiled")]
            rows.append([CASES[name].title, launched, *times, *ratios])
    return report.markdown(header, rows, labels=2)


def training_table(results: dict[str, Any]) -> str:
    rows = []
    for model, score in results.items():
        task, measure, steps = TRAININGS[model]
        rows.append([task, f"`{model}`", str(steps), "failed" if score is None else f"{measure} {score:.3f}"])
    return report.markdown(["Task", "Model", "Steps", "Score on held-out data"], rows, labels=2)


def steps_table(results: dict[str, Any]) -> str:
    rows = []
    for model, seconds in results.items():
        times = [f"{1e3 * seconds[way]:.1f}" if seconds else "failed" for way in ("launched", "replayed")]
        rows.append([f"`{model}`", STEPPED[model], *times])
    return report.markdown(["Model", "Batch", "From Python, ms", "From graphs, ms"], rows, labels=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmarks" / "gpu")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part called {', '.join(unknown)}")
    folder, jobs = options.out, str(ROOT / "benchmarks" / "gpu_jobs.py")
    folder.mkdir(parents=True, exist_ok=True)
    machine = answer(start(folder, "machine", jobs, "machine", options.device))
    if machine is None:
        raise SystemExit(f"PyTorch cannot use the device {options.device}. {folder / 'machine.log'} says why.")

    def start_all(part: str, names: Any) -> dict[str, subprocess.Popen[str]]:
        return {x: start(folder, f"{part}-{x}", jobs, part, options.device, x) for x in names if part in options.parts}

    timings, trainings = start_all("speed", options.cases), start_all("training", TRAININGS)
    stepping = start_all("steps", STEPPED)
    lines, failed = [f"{machine}."], []
    if "tests" in options.parts:
        workers = str(min(8, os.cpu_count() or 1))
        if start(folder, "tests", "-m", "pytest", "-qn", workers, *TESTS, log_output=True).wait():
            failed.append("tests")
        summary = (folder / "tests.log").read_text().splitlines()[-1]
        lines.append(f"The GPU tests: {summary.strip('= ').split(' in ')[0]}.")
    print(*lines, flush=True)
    scores = {name: answer(process) for name, process in trainings.items()}
    print(training_table(scores), flush=True)
    for process in (*timings.values(), *stepping.values()):
        assert process.stdout is not None
        process.stdout.readline()  # it has compiled, and waits for its turn
    speeds = {name: answer(process) for name, process in timings.items()}
    steps = {name: answer(process) for name, process in stepping.items()}
    print(speed_table(speeds), steps_table(steps), sep="\n")

    tables = {"card": " ".join(lines), "speed": speed_table(speeds), "training": training_table(scores)}
    tables["steps"] = steps_table(steps)
    (folder / "tables.md").write_text("\n\n".join(tables.values()) + "\n", encoding="utf-8")
    if failed := failed + [name for part in (scores, speeds, steps) for name in part if part[name] is None]:
        raise SystemExit(f"These failed: {', '.join(failed)}. Their logs are in {folder}.")
    if options.device != "cpu" and set(options.parts) == set(PARTS) and speeds.keys() == CASES.keys():
        report.update_page(ROOT / "docs" / "gpu.md", tables)


if __name__ == "__main__":
    main()
