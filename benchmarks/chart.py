"""Draw the README's chart from the file that `python -m benchmarks --json FILE` wrote."""

import argparse
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.race import family
from benchmarks.results import amount, load, times

IMAGE = Path(__file__).parents[1] / "docs" / "images" / "speed.png"
# The lines to draw, in order, and their captions.
CAPTIONS = {
    r"stack (\d+)×(\d+)×(\d+) float64, NumPy input": "{} fits of {} rows, p={}",
    r"shape (\d\d+)×(\d+)×(12|32|128) float64, NumPy input": "{} fits of {} rows, p={}",
    r"shape 1×(\d+)×(\d+) float64, NumPy input": "One fit of {} rows, p={}",
    r"targets 200×6, (\d+) with SSE float64, NumPy input": "One design, {} targets",
    r"gradient (\d+)×32×3 float64, grad": "Gradient of {} fits",
    r"groups (\d+) rows in (\d+), p=5, (\w+) float64, NumPy input": "{0} {2} rows in {1} groups",
    r"tidy \d+ rows in (\d+), p=5, shuffled float64, Polars": "Table of estimates for {} groups",
    r"rolling (\d+)×(\d+)×3 float64, NumPy input, window 252": "Rolling windows, {} series of {} rows",
}


def bars(results):
    for pattern, caption in CAPTIONS.items():
        for result in results:
            if result.peers and (match := re.fullmatch(pattern, result.name)):
                yield caption.format(*(f"{int(part):,}" if part.isdigit() else part for part in match.groups())), result


def draw(machine, captioned):
    figure = Figure(figsize=(9, 1.3 + 0.34 * len(captioned)), layout="constrained")
    axes = figure.subplots()
    captions, ratios, notes = [], [], []
    for caption, result in captioned:
        peer = result.peers[result.fastest].seconds
        captions.append(caption)
        ratios.append(peer / result.value)
        notes.append(f"{times(ratios[-1])}   {amount(result.value, 's')}; {family(result.fastest)} {amount(peer, 's')}")
    colours = ["#2a6f97" if ratio >= 1 else "#c8553d" for ratio in ratios]
    drawn = axes.barh(range(len(ratios)), ratios, 0.65, color=colours, tick_label=captions)
    axes.bar_label(drawn, notes, padding=5, fontsize=9, backgroundcolor="white")
    axes.axvline(1, color="0.6", linewidth=1, zorder=0)
    axes.set(xlim=(0, 1.75 * max(ratios)), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlabel(machine, fontsize=8, color="0.4")
    axes.set_title("Times as fast as the fastest peer, in float64", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return figure


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--image", type=Path, default=IMAGE)
    options = parser.parse_args()
    machine, results = load(options.json)
    if not (captioned := list(bars(results))):
        parser.error(f"{options.json} holds none of the charted lines; run the benchmarks with peers and no filter")
    options.image.parent.mkdir(parents=True, exist_ok=True)
    draw(machine, captioned).savefig(options.image, dpi=130)


if __name__ == "__main__":
    main()
