"""Where each row's window lies, if windows differ in their number of rows."""

from typing import NamedTuple

import numpy as np


class Spans(NamedTuple):
    """For the rows (n,) of series that stand end to end.

    A window starts in its last row's segment, and then at its start, or else in the segment before that.
    """

    first: np.ndarray  # row of each window
    last: np.ndarray  # later than the row itself, if rows share a time
    opens: np.ndarray  # whether the row starts a segment
    clock: np.ndarray | None  # integers that weights decay by
    rate: float | None  # halvings per tick of the clock

    def segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last row of each row's segment."""
        starts = np.flatnonzero(self.opens).astype(np.int32)
        sizes = np.diff(starts, append=np.int32(len(self.opens)))
        return starts.repeat(sizes), (starts + sizes - 1).repeat(sizes)

    def decay(self, earlier: np.ndarray | slice, later: np.ndarray | slice) -> np.ndarray | None:
        """From some rows to others. One in another series may be later in time, and its decay is never used."""
        if self.clock is None or self.rate is None:
            return None
        ticks = (self.clock[later] - self.clock[earlier]).view(np.uint64)  # which 292 years of nanoseconds need
        return np.exp2(ticks * -self.rate)
