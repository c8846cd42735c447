"""The tables and the chart of performance.py."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from cases import CASES, COMPARED, SCALED, VERSIONS

COLOURS = {"textbook": "#b8b8b8", "plain": "#7f7f7f", "compiled": "#d9a441", "capsnet": "#1f6fb4"}


class Result(NamedTuple):
    runs: dict[str, Any]  # by allocator
    memory: dict[str, int]

    @property
    def last(self) -> Any:
        """The run with huge pages, if there is one."""
        return list(self.runs.values())[-1]


def load(folder: Path) -> dict[str, Result]:
    """The cases whose time and memory have both been measured."""
    paths = {name: [folder / f"{name}.{kind}.json" for kind in ("time", "memory")] for name in CASES}
    return {
        name: Result(*(json.loads(path.read_text()) for path in pair))
        for name, pair in paths.items()
        if all(path.exists() for path in pair)
    }


def tables(results: dict[str, Result]) -> dict[str, str]:
    compared = {name: results[name] for name in COMPARED if name in results}
    scaled = {name: results[name] for name in SCALED if name in results}
    return ({"compared": _comparison(compared)} if compared else {}) | ({"scaled": _scaling(scaled)} if scaled else {})


def update_page(page: Path, tables: dict[str, str]) -> None:
    """Put each table between its <!-- name --> and <!-- /name --> marks."""
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        text, count = re.subn(f"(?s)(<!-- {name} -->).*(<!-- /{name} -->)", rf"\1\n{table}\n\2", text)
        if count != 1:
            raise SystemExit(f"{page} has lost the marks around its table {name!r}")
    page.write_text(text, encoding="utf-8")


def draw(results: dict[str, Result], path: Path) -> None:
    import matplotlib  # late: a child's peak memory starts from this process's
    from matplotlib.figure import Figure

    names = [name for name in COMPARED if name in results]
    if not names:
        return
    figure = Figure(figsize=(9, 2 * -(-len(names) // 2) + 0.4), layout="constrained")
    for index, name in enumerate(names):
        axes = figure.add_subplot(-(-len(names) // 2), 2, index + 1)
        times = results[name].last["seconds"]
        speeds = [times["plain"] / time for time in times.values()]
        bars = axes.barh([VERSIONS[v].strip("`") for v in times], speeds, color=[COLOURS[v] for v in times])
        axes.bar_label(
            bars, [f"{s:.1f}×  ({_ms(t)} ms)" for s, t in zip(speeds, times.values(), strict=True)], padding=4
        )
        axes.set(xlim=(0, 1.5 * max(speeds)), xticks=[])
        axes.set_title(COMPARED[name].title, loc="left", fontsize=11, fontweight="bold")
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    allocator = list(results[names[0]].runs)[-1]
    figure.supxlabel(f"Speed relative to the best plain version; longer is faster (allocator: {allocator})", size=10)
    with matplotlib.rc_context({"svg.hashsalt": "capsnet"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _comparison(results: dict[str, Result]) -> str:
    first = next(iter(results.values()))
    header = ["Case", "Version"]
    for allocator in first.runs:
        header += [f"ms, {allocator}", "speed"]
    rows = []
    peak = max(run["peak"] for result in results.values() for run in result.runs.values())
    for name, result in results.items():
        for version, label in VERSIONS.items():
            row = [COMPARED[name].title if version == "textbook" else "", label]
            for run in result.runs.values():
                row += [_ms(run["seconds"][version]), f"{run['seconds']['plain'] / run['seconds'][version]:.2f}"]
            row += [_mb(result.memory[version]), f"{result.last['flops'] / result.last['seconds'][version] / peak:.0%}"]
            rows.append([f"**{cell}**" if cell and version == "capsnet" else cell for cell in row])
    table = markdown([*header, "peak MB", "share of peak"], rows, labels=2)
    return f"{table}\n\n{first.last['machine']}. Matrix products peaked at {peak / 1e9:.0f} GFLOP/s."


def _scaling(results: dict[str, Result]) -> str:
    rows = []
    for name, result in results.items():
        case, times = SCALED[name], result.last["seconds"]
        sizes = (case.batch, case.children, case.parents)
        row = [case.title, *map(str, sizes), _mb(case.batch * case.children * case.parents * 16 * 4)]
        row += [_ms(times[version]) if version in times else "–" for version in ("plain", "capsnet")]
        row += [f"{times['plain'] / times['capsnet']:.1f}" if "plain" in times else "–"]
        rows.append(
            row + [_mb(result.memory[version]) if version in times else "–" for version in ("plain", "capsnet")]
        )
    header = ["Layer", "B", "I", "J", "votes, MB", "plain, ms", "capsnet, ms", "speed", "plain, MB", "capsnet, MB"]
    return markdown(header, rows, labels=1)


def markdown(header: list[str], rows: list[list[str]], labels: int) -> str:
    alignment = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *rows])


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f}"


def _mb(size: int) -> str:
    return f"{size / 1e6:,.0f}"
