"""A line of the table, and how the table is printed and stored."""

import dataclasses
import json
import math
import os
import platform
from pathlib import Path

import jax
import numpy as np

from benchmarks.race import Timing, family

# The references are good to about 13 digits, and to about 11 on hard data, so these leave a margin below the promise.
REQUIRED_DIGITS = {"float64": 9, "float32": 4}
# A first call may take this many times as long as that of the hand-written vmap.
FIRST_CALL_LIMIT = 5


@dataclasses.dataclass
class Result:
    """A cost, and the reference that has to be `goal` times as large."""

    name: str
    value: float
    unit: str  # "s", "B" or a plural noun
    reference: str | None = None
    reference_value: float | None = None
    goal: float | None = None
    dtype: str = "float64"
    ours: Timing | None = None
    peers: dict[str, Timing] = dataclasses.field(default_factory=dict)
    floors: dict[str, float] = dataclasses.field(default_factory=dict)  # seconds to read, copy or transfer the input
    input_bytes: int = 0
    first_call_by_hand: float | None = None

    @property
    def ratio(self):
        if self.reference_value is None:
            return None
        return self.reference_value / self.value if self.value > 0 else math.inf

    @property
    def fastest(self):
        return min(self.peers, key=lambda name: self.peers[name].seconds, default=None)

    @property
    def wrong(self):
        return self.ours is not None and self.ours.digits < REQUIRED_DIGITS[self.dtype]

    @property
    def missed(self):
        return self.goal is not None and self.ratio is not None and self.ratio < self.goal


def machine():
    device = jax.devices()[0]
    return (
        f"{device.device_kind}; {os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
        f"JAX {jax.__version__}, NumPy {np.__version__}"
    )


def save(path, results):
    Path(path).write_text(json.dumps({"machine": machine(), "results": list(map(dataclasses.asdict, results))}))


def load(path):
    """The machine and the results that `save` wrote."""
    stored = json.loads(Path(path).read_text())
    results = [Result(**fields) for fields in stored["results"]]
    for result in results:
        result.ours = result.ours and Timing(**result.ours)
        result.peers = {name: Timing(**timing) for name, timing in result.peers.items()}
    return stored["machine"], results


def markdown(rows):
    """A table of dictionaries, without the columns that are empty throughout."""
    columns = [name for name in dict.fromkeys(name for row in rows for name in row) if any(r.get(name) for r in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name) or "" for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(results, baseline=()):
    earlier = {result.name: result.value for result in baseline}
    sampled = [(peer.share, name) for result in results for name, peer in result.peers.items() if peer.share < 1]
    scaled = {name: share for share, name in sorted(sampled, reverse=True)}
    notes = [f"{machine()}. Medians of interleaved runs; correct digits in brackets."]
    if scaled:
        shares = ", ".join(f"{name} on {share:.1%} or more" for name, share in scaled.items())
        notes.append(f"\\* Timed on part of the work and scaled up: {shares}.")
    return "\n\n".join([markdown([cells(result, earlier.get(result.name)) for result in results]), *notes])


def cells(result, earlier=None):
    ours, fastest = result.ours, result.peers.get(result.fastest)
    read, copy, transfer = (result.floors.get(name) for name in ("read", "copy", "transfer"))
    return {
        "work": result.name,
        "jaxlsq": timing_text(ours) + (" **wrong**" if result.wrong else "")
        if ours
        else amount(result.value, result.unit),
        "fastest peer": fastest and f"{family(result.fastest)} {timing_text(fastest)}",
        "speed-up": fastest and times(fastest.seconds / result.value),
        "target against": (result.goal or not ours) and result.reference and _reference(result),
        "ratio": (result.goal or not ours) and result.reference and times(result.ratio),
        "needed": result.goal and times(result.goal) + (" **missed**" if result.missed else ""),
        "reads": read and times(result.value / read),
        # A copy moves every byte twice, and a fit once.
        "of copy bandwidth": copy
        and f"{copy / 2 / result.value:.0%} of {amount(2 * result.input_bytes / copy, 'B')}/s",
        "transfer": transfer and amount(transfer, "s"),
        "first call (by hand)": ours and _first_call(ours.first_call, result.first_call_by_hand),
        "over baseline": earlier and times(result.value / earlier),
    }


def amount(value, unit):
    if unit == "s":
        return f"{value:.2f} s" if value >= 0.999 else f"{1e3 * value:.3g} ms"
    if unit == "B":
        return f"{value / 1e9:.3g} GB" if value >= 0.999e9 else f"{value / 1e6:.3g} MB"
    return f"{value:g} {unit}"


def times(ratio):
    return "∞" if ratio == math.inf else f"{ratio:.0f}×" if ratio >= 100 else f"{ratio:.3g}×"


def timing_text(timing):
    scaled = "\\*" if timing.share < 1 else ""
    return f"{amount(timing.seconds, 's')}{scaled} [{int(timing.digits)}]"


def _reference(result):
    if peer := result.peers.get(result.reference):
        return f"{family(result.reference)} {timing_text(peer)}"
    return f"{result.reference} {amount(result.reference_value, result.unit)}"


def _first_call(ours, by_hand):
    if by_hand is None:
        return f"{ours:.2f} s"
    return f"{ours:.2f} s ({by_hand:.2f})" + (" **slow**" if ours > FIRST_CALL_LIMIT * by_hand else "")
