"""Where a line over time breaks, and which of its points to draw."""

import numpy as np

# Three months are no gap in monthly data, whatever their length, and four are.
GAP_IN_STEPS = 3.5
# Markets close for up to 11 days, as at the Chinese New Year. Half a day allows for a change of clocks.
LONGEST_HOLIDAY = 11.5
MAX_POINTS = 2000


def after_gap(time: np.ndarray, in_days: bool) -> np.ndarray:
    """Flags for the ascending times that follow a step much longer than the usual one."""
    steps = np.diff(time, prepend=time[:1])
    if not len(forward := steps[steps > 0]):  # a tie is no step
        return np.zeros(len(time), bool)
    median, long = np.quantile(forward, [0.5, 0.9], method="lower")
    # Longer steps that recur, as weekends do, are usual too; but frequent gaps must not pass for such steps.
    longest = GAP_IN_STEPS * min(long, 3 * median)
    if in_days and median > 0.9:
        longest = max(longest, LONGEST_HOLIDAY)
    return steps > longest


def stretches(estimate: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last point of each run that no gap or missing estimate interrupts."""
    known = np.isfinite(estimate)
    joined = known[1:] & known[:-1] & ~gaps[1:]
    return np.flatnonzero(known & ~np.append(False, joined)), np.flatnonzero(known & ~np.append(joined, False))


def outline(estimate: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The points to draw: all, or of a long series the ends of every stretch and the extremes of every few pixels."""
    known = np.flatnonzero(np.isfinite(estimate))
    if len(known) <= MAX_POINTS:
        return known
    size = -(-2 * len(known) // MAX_POINTS)
    buckets = np.pad(known, (0, -len(known) % size), "edge").reshape(-1, size)
    values, each = estimate[buckets], np.arange(len(buckets))
    return np.unique(np.concatenate([first, last, buckets[each, values.argmin(1)], buckets[each, values.argmax(1)]]))
