"""Where each group's rows are, found on the host."""

from typing import NamedTuple

import numpy as np

from jaxlsq._kernels.workers import in_parallel

# Codes per step: their temporaries stay in the cache.
CHUNK = 1 << 17


class Grouping(NamedTuple):
    """Group g holds rows order[bounds[g] : bounds[g + 1]], in their original order."""

    bounds: np.ndarray
    order: np.ndarray | None  # None if the rows are sorted already


def group_rows(codes: np.ndarray, num_groups: int) -> Grouping:
    chunks = [slice(start, start + CHUNK) for start in range(0, len(codes), CHUNK)]
    if all((codes[1:][chunk] >= codes[:-1][chunk]).all() for chunk in chunks):
        # In the codes' own type, or NumPy would convert them all.
        within = min(num_groups, np.iinfo(codes.dtype).max + 1)
        starts = np.searchsorted(codes, np.arange(within).astype(codes.dtype))
        return Grouping(np.concatenate([starts, np.full(num_groups + 1 - within, len(codes))]), None)

    # Sorting (code, row) packed into one integer is several times as fast as a stable argsort.
    packed = np.empty(len(codes), "<i8")

    def pack(chunk: slice) -> None:
        high = np.maximum(codes[chunk].astype(np.int64, copy=False), -1) << 32
        np.bitwise_or(high, np.arange(chunk.start, chunk.start + len(high)), out=packed[chunk])

    in_parallel(pack, chunks)
    halves = [packed]
    if len(chunks) > 1:
        packed.partition(len(packed) // 2)
        halves = np.split(packed, [len(packed) // 2])
    in_parallel(np.ndarray.sort, halves)
    return Grouping(np.searchsorted(packed, np.arange(num_groups + 1) << 32), packed.view("<i4")[::2])
