"""Measure capsnet beside plain PyTorch, and write the tables and the chart of docs/performance.md.

    python benchmarks/performance.py                    # everything
    python benchmarks/performance.py step --only time   # one piece; the rest comes from earlier runs
    python benchmarks/performance.py --device cuda

Results, tables and chart go to build/benchmarks/DEVICE/. The CPU's also go into the page, once every case has run.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import report
from cases import ALLOCATORS, CASES

ROOT = Path(__file__).resolve().parents[1]


def measure(case: str, device: str, allocator: str, *flags: str) -> Any:
    print(case, allocator, *flags, file=sys.stderr)
    command = [sys.executable, str(ROOT / "benchmarks" / "measure.py"), case, "--device", device, *flags]
    environment = os.environ | {"THP_MEM_ALLOC_ENABLE": ALLOCATORS[allocator]}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--only", choices=["time", "memory", "report"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case called {', '.join(unknown)}")

    folder = ROOT / "build" / "benchmarks" / options.device
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        case = CASES[name]
        if options.only in (None, "time"):
            allocators = case.allocators if options.device == "cpu" else ["default"]  # huge pages are the host's
            times = {allocator: measure(name, options.device, allocator) for allocator in allocators}
            (folder / f"{name}.time.json").write_text(json.dumps(times))
        if options.only in (None, "memory"):  # after the times, which leave the compilers' caches warm
            with ThreadPoolExecutor(2) as pool:  # no timings, so they may overlap
                peaks = pool.map(partial(measure, name, options.device, "default", "--memory"), case.versions)
                memory = dict(zip(case.versions, peaks, strict=True))
            (folder / f"{name}.memory.json").write_text(json.dumps(memory))

    results = report.load(folder)
    tables = report.tables(results)
    print(*tables.values(), sep="\n\n")
    (folder / "tables.md").write_text("\n\n".join(tables.values()) + "\n", encoding="utf-8")
    report.draw(results, folder / "performance.svg")
    if options.device == "cpu" and results.keys() == CASES.keys():
        report.update_page(ROOT / "docs" / "performance.md", tables)
        report.draw(results, ROOT / "docs" / "performance.svg")


if __name__ == "__main__":
    main()
