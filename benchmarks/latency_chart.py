"""Draws what latency.py measured. Needs matplotlib.

python benchmarks/latency_chart.py results.json docs/latency.svg
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLOURS = {"autocast": "#0072b2", "autocast + exact": "#56b4e9", "torch.compile": "#e69f00"}


def draw(results: Path, chart: Path) -> None:
    rows = [row for row in json.loads(results.read_text())["rows"] if "ms" in row]
    times = {(row["model"], row["shape"], row["route"]): row["ms"] for row in rows}
    models, shapes = (list(dict.fromkeys(row[key] for row in rows)) for key in ("model", "shape"))
    plt.rcParams |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}
    figure, panels = plt.subplots(
        1, len(shapes), figsize=(10, 3.2), sharey=True, layout="constrained"
    )
    for panel, shape in zip(panels, shapes, strict=True):
        for offset, (peer, colour) in enumerate(COLOURS.items(), -1):
            ratios = [times[m, shape, peer] / times[m, shape, "trtbuild"] for m in models]
            panel.bar(np.arange(len(models)) + offset / 4, ratios, 0.25, color=colour, label=peer)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=shape, xticks=range(len(models)), xticklabels=models)
    panels[0].set_ylabel("latency over trtbuild's")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
