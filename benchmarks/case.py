"""The two kinds of benchmark: a race on one workload, and a measurement of something other than time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.race import ROUNDS, Contender, Field, family, jitted, race
from benchmarks.results import Result


class Line(NamedTuple):
    """One way of calling jaxlsq, and how many times faster it has to be."""

    route: str
    goal: float | None = None
    against: tuple[str, ...] = ()  # the fastest of these peers or routes; by default the fastest peer
    note: str = ""

    @property
    def eager(self):
        return not self.route.startswith(("jit", "grad"))


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    lines: list[Line]

    def name(self, line):
        return f"{self.title}, {line.route}{line.note}"

    def only(self, names):
        return dataclasses.replace(self, lines=[line for line in self.lines if self.name(line) in names])

    def matching(self, filters):
        """This case with the lines whose name holds every word of some filter."""

        def matches(line):
            return any(all(word in self.name(line).lower() for word in text.lower().split()) for text in filters)

        return dataclasses.replace(self, lines=list(filter(matches, self.lines)))


@dataclasses.dataclass(frozen=True)
class Gauge(Case):
    """`measure(route)` gives the value, its unit, and the name and value of its reference."""

    measure: Callable[[str], tuple[float, str, str, float]]

    def run(self, **_):
        return [Result(self.name(line), *self.measure(line.route), line.goal) for line in self.lines]


@dataclasses.dataclass(frozen=True)
class Race(Case):
    workload: Callable[[], Field]
    dtype: str = "float64"

    def run(self, *, alone=False, gpu=False, rounds=ROUNDS):
        named = {name for line in self.lines for name in line.against}
        wanted = named | {line.route for line in self.lines}
        with jax.enable_x64(self.dtype == "float64"):
            field = self.workload()
            ours = {name: build for name, build in field.ours.items() if name in wanted}
            floors = _floors(field.inputs, gpu)
            eager = any(line.eager for line in self.lines)
            rivals = {name: build for name, build in field.peers.items() if eager or not name.endswith("from NumPy")}
            timings = race(ours | floors, {} if alone else rivals, named, rounds)

        by_hand = timings.get("JAX by hand")

        def result(line):
            # A route that starts from the host meets only peers that do, and the one that its target names.
            peers = {
                name: timing for name, timing in timings.items()
                if name in field.peers and (not line.eager or not timing.resident or name in line.against)
            }  # fmt: skip
            rivals = [name for name in peers if not line.against or family(name) in line.against]
            rivals += [name for name in line.against if name in ours and name in timings]
            rival = min(rivals, key=lambda name: timings[name].seconds, default=None)
            return Result(
                self.name(line), timings[line.route].seconds, "s", rival, rival and timings[rival].seconds, line.goal,
                self.dtype, timings[line.route], peers, {name: timings[name].seconds for name in floors},
                sum(array.nbytes for array in field.inputs), by_hand and by_hand.first_call,
            )  # fmt: skip

        return [result(line) for line in self.lines if line.route in timings]


def _floors(inputs, gpu):
    """What moving the input costs without any arithmetic."""
    floors = {"read": functools.partial(_read, inputs)}
    if gpu:
        floors["copy"] = lambda: jitted(lambda *arrays: [-array for array in arrays], *inputs)
        floors["transfer"] = lambda: Contender(lambda: jax.device_put(inputs, may_alias=False))
    return floors


def _read(inputs):
    """As many bytes, summed along long rows: the reduction that XLA runs at the speed of memory."""
    rows = -(-sum(array.nbytes for array in inputs) // 4096)
    return jitted(lambda block: block.sum(-1), jnp.ones((rows, 1024), jnp.float32))
