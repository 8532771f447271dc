"""Where each group's rows are, found on the host."""

import dataclasses
import functools

import numpy as np

from jaxlsq._kernels.workers import in_parallel

# Codes per step: their temporaries stay in the cache.
CHUNK = 1 << 17
# The rows that are looked at to guess how a table is ordered.
PROBE_ROWS = 1024


@dataclasses.dataclass
class Grouping:
    """In stretch s of the table, group g holds rows order[bounds[s, g] : bounds[s, g + 1]], in their original order."""

    bounds: np.ndarray
    order: np.ndarray | None  # None if the rows are sorted already, and then they are one stretch

    @functools.cached_property
    def cuts(self) -> np.ndarray:
        """(stretches + 1, groups): how many rows of each group come before each stretch, and then all of them."""
        return np.cumsum(np.pad(np.diff(self.bounds), [(1, 0), (0, 0)]), 0)

    def rows(self, groups: np.ndarray, skip: np.ndarray, count: np.ndarray) -> slice | np.ndarray:
        """`count` rows of each of `groups` from its row `skip` on, end to end."""
        cuts = self.cuts[:, groups]
        within = np.clip(cuts, skip, skip + count)
        start, size = (self.bounds[:, groups] + within[:-1] - cuts[:-1]).T, np.diff(within, axis=0).T
        start, size = start[size > 0], size[size > 0]
        if np.array_equal(start[1:], (start + size)[:-1]):
            places = slice(start[0], start[-1] + size[-1]) if len(start) else slice(0, 0)
        else:
            places = np.repeat(start - (np.cumsum(size) - size), size) + np.arange(size.sum())
        return places if self.order is None else self.order[places].astype(np.intp)


def group_rows(codes: np.ndarray, num_groups: int, stretch: int | None = None) -> Grouping:
    """Rows that are out of order are sorted within each `stretch` of so many rows, by default as a whole."""
    chunks = _slices(len(codes), CHUNK)
    if all((codes[1:][chunk] >= codes[:-1][chunk]).all() for chunk in chunks):
        # In the codes' own type, or NumPy would convert them all.
        within = min(num_groups, np.iinfo(codes.dtype).max + 1)
        starts = np.searchsorted(codes, np.arange(within).astype(codes.dtype))
        return Grouping(np.concatenate([starts, np.full(num_groups + 1 - within, len(codes))])[None], None)

    # Sorting (code, row) packed into one integer is several times as fast as a stable argsort.
    packed, firsts = np.empty(len(codes), "<i8"), np.arange(num_groups + 1) << 32

    def pack(chunk: slice) -> None:
        high = np.maximum(codes[chunk].astype(np.int64, copy=False), -1) << 32
        np.bitwise_or(high, np.arange(chunk.start, chunk.start + len(high)), out=packed[chunk])

    in_parallel(pack, chunks)
    stretches = _slices(len(codes), stretch or len(codes))
    parts = [packed[part] for part in stretches]
    if len(parts) == 1 < len(chunks):  # so that two threads can sort
        packed.partition(len(packed) // 2)
        parts = np.split(packed, [len(packed) // 2])
    in_parallel(np.ndarray.sort, parts)
    bounds = in_parallel(lambda part: part.start + np.searchsorted(packed[part], firsts), stretches)
    return Grouping(np.stack(bounds), packed.view("<i4")[::2])


def is_panel(codes: np.ndarray) -> bool:
    """Whether most rows belong to the group after that of the row before, so that neighbouring groups lie together."""
    return bool(np.median(np.diff(codes[:PROBE_ROWS].astype(np.int64))) == 1)


def _slices(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]
