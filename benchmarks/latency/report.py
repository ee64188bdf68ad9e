"""The results as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import networks
from benchmarks.racing import print_table

PEERS = ("autocast", "torch.compile", "max-autotune")
Cells = dict[tuple[str, str, str], dict[str, Any]]
"""Result rows by model, shape and route. A row for the mixed stream has an empty shape."""


def speed_ups(cells: Cells, peer: str, shape: str, models: Iterable[str]) -> dict[str, float]:
    return {
        model: cells[model, shape, peer]["ms"] / cells[model, shape, "trtbuild"]["ms"]
        for model in models
        if {(model, shape, peer), (model, shape, "trtbuild")} <= cells.keys()
    }


def print_tables(results: Sequence[dict[str, Any]]) -> None:
    cells = {(row["model"], row.get("shape", ""), row["route"]): row for row in results}
    models = [name for name in networks.ARCHITECTURES if any(key[0] == name for key in cells)]
    shapes = list(dict.fromkeys(shape for _, shape, route in cells if route == "trtbuild"))

    def cell(*key: str) -> str:
        return f"{cells[key]['ms']:.2f} ({1000 * cells[key]['error']:.1f})" if key in cells else ""

    def mean(*arguments: Any) -> str:
        ratios = speed_ups(cells, *arguments).values()
        return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""

    routes = ("trtbuild", *PEERS)
    rows = ([m, s, *(cell(m, s, route) for route in routes)] for m in models for s in shapes)
    print_table(["ms (error in thousandths)", "Shape", *routes], rows)
    groups = {"all": models, "set aside": networks.HELD_OUT}
    rows = ([g, s, *(mean(p, s, groups[g]) for p in PEERS)] for g in groups for s in shapes)
    print_table(["Speed-up: geometric mean (least)", "Shape", *PEERS], rows)
    columns = [("Engine", key) for key in ("mean", "replays", "p99")] + [("dynamic", "mean")]
    rows = (
        [m, *(f"{cells[m, '', r][key]:.2f}" if (m, "", r) in cells else "" for r, key in columns)]
        for m in models
    )
    print_table(["Mixed stream, ms", "`Engine`", "Bare replays", "p99", "torch.compile"], rows)
    for row in (each for each in cells.values() if each["route"] == "threads"):
        print(f"{row['model']}: {row['wrong']} wrong results in {row['calls']} calls from threads")
