"""The chart of speed beside the fastest peer."""

from matplotlib.figure import Figure

from benchmarks.race import family
from benchmarks.results import amount, times


def draw(machine, captioned):
    figure = Figure(figsize=(10, 1.3 + 0.34 * len(captioned)), layout="constrained")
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
    axes.set_title("Times as fast as the fastest peer", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return figure
