"""Draws docs/speed.png from the table in docs/performance.md.

python -m tests.benchmarks.chart
"""

import re

import matplotlib.pyplot as plt

from tests.support.helpers import ROOT


def main():
    lines = (ROOT / "docs/performance.md").read_text().splitlines()
    cells = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    rows = [row for row in cells if len(row) == 5 and re.fullmatch(r"[\d.]+x", row[4])]
    rows = [row for row in rows if not row[2].startswith(("our ", "one "))][::-1]
    rows = [row for row in rows if not re.search("without the kernel|written by us", row[0])]
    ratios = [float(row[4][:-1]) for row in rows]
    figure, axes = plt.subplots(figsize=(11, 0.26 * len(rows) + 0.8), layout="constrained")
    labels = [f"{row[0]}  vs  {row[2]}".replace("`", "") for row in rows]
    colours = ["#c4622d" if ratio < 1 else "#2f6f9f" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [row[4] for row in rows], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.13, 100), ylim=(-0.7, len(rows) - 0.3))
    axes.set_xlabel("Our speed over the peer's (orange: slower)")
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.tick_params(labelsize=8)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.png", dpi=90)


if __name__ == "__main__":
    main()
