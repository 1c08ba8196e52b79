"""Draws the time of each contender in each case, from the files that the benchmarks write with --json."""

import argparse
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from .report import OWNERS, amount

OURS, PEERS, REFERENCE, INK = "#1f6feb", "#d0873a", "#9aa4af", "#24292f"
STYLE = {"font.size": 10, "text.color": INK, "ytick.labelcolor": INK, "svg.hashsalt": "the same ids in every run"}
INCHES_PER_BAR, BARS_PER_TITLE = 0.27, 1.9

Times = dict[str, float]  # By the figure's name.


def times_of(record: dict, figure: str) -> Times:
    times = {name: seconds for name, seconds in record["figures"].items() if name.partition(".")[2] == figure}
    return dict(sorted(times.items(), key=lambda item: item[1]))


def draw(axes: Axes, title: str, times: Times) -> None:
    """Each case has a scale of its own, from zero."""
    owners = [name.partition(".")[0] for name in times]
    ours = next((seconds for name, seconds in times.items() if name.startswith("outsize")), None)
    colours = [OURS if "outsize" in owner else REFERENCE if "loaded" in owner else PEERS for owner in owners]
    labels = [
        amount(name, seconds) + (f"  ({seconds / ours:.1f}x as long)" if ours and colour == PEERS else "")
        for (name, seconds), colour in zip(times.items(), colours, strict=True)
    ]
    bars = axes.barh([OWNERS.get(owner, owner) for owner in owners], list(times.values()), 0.72, color=colours)
    axes.bar_label(bars, labels, padding=5)
    axes.set_title(re.sub(r"^[\w-]+/", "", title), loc="left", fontsize=10, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.38 * max(times.values())), ylim=(len(times) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--cases", type=lambda names: names.split(","), help="which to draw, in order; else all")
    parser.add_argument("--figure", default="decode_seconds", help="which of each contender's times")
    parser.add_argument("--title", default="Time per token (shorter is better)", help="above the whole plot")
    parser.add_argument("--out", type=Path, default=Path("docs/benchmarks.svg"), help="an .svg or a .png")
    options = parser.parse_args()

    records = [item for path in options.results for item in json.loads(path.read_text()).items()]
    if unknown := set(options.cases or ()) - dict(records).keys():
        parser.error(f"the files have no case {min(unknown)!r}")
    chosen = [record for case in options.cases or dict(records) for name, record in records if name == case]
    panels = [(record["title"], times) for record in chosen if (times := times_of(record, options.figure))]
    if not panels:
        parser.error(f"no case has a figure {options.figure!r}")

    with plt.rc_context(STYLE):
        heights = [len(times) for _, times in panels]
        size = 8, INCHES_PER_BAR * (sum(heights) + BARS_PER_TITLE * (len(panels) + 1))
        figure, grid = plt.subplots(
            len(panels), squeeze=False, figsize=size, height_ratios=heights, layout="constrained"
        )
        figure.suptitle(options.title, fontsize=13, fontweight="bold")
        figure.get_layout_engine().set(h_pad=0.1)
        for axes, panel in zip(grid.flat, panels, strict=True):
            draw(axes, *panel)
        figure.savefig(options.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
