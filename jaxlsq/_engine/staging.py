"""Blocks of rows that XLA can read in place: views of NumPy arrays where possible, and else copies."""

import functools
import itertools
import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxlsq._input.arrays import Pieces, exact_type, width
from jaxlsq._input.problem import Problem
from jaxlsq._input.types import FLOAT32, Model
from jaxlsq._input.words import to_words, word_count
from jaxlsq._layouts.grouping import Grouping

# XLA:CPU copies any input that does not start at a multiple of this many bytes.
ALIGNMENT = 64
# So a block is read in place from up to this many elements before its first.
SLACK = ALIGNMENT // FLOAT32.itemsize
# Fewer elements are copied sooner than a view of them is made.
WORTH_VIEWING = 1 << 13
# Up to this many separate columns of X are each read where they lie. More are copied together, to keep the code small.
MOST_STRIPS = 16


class Format(NamedTuple):
    """How a block of one strip is laid out."""

    matrix: int  # 0 for X, 1 for y and 2 for the weights
    columns: int
    by_column: bool


class Block(NamedTuple):
    """The words of the strips of X, of y and of any weights. Each is flat, and starts at its strip's offset."""

    words: list[list[np.ndarray]]
    offsets: list[Any]
    formats: tuple[Format, ...]


class _Matrix(NamedTuple):
    role: int  # as in `Format`
    pieces: Pieces
    word: np.dtype
    counts: list[int]  # words per piece
    by_column: bool  # columns are copied whole, as they lie
    lines: np.ndarray | None  # the cache lines that hold it, if XLA can read it as it is
    lead: int  # the elements of those that come before it


class HostRows:
    """The rows of a problem. Fits are numbered by member of the batch, or by group if there is no batch."""

    def __init__(self, problem: Problem, model: Model, grouping: Grouping | None = None) -> None:
        self.model, self.grouping, self.batch = model, grouping, problem.batch
        self.n, self.p, self.k = problem.sizes
        self.fits = math.prod(self.batch) if grouping is None else grouping.cuts.shape[1]
        self._buffers = threading.local()
        X = self._matrix(0, problem.X)
        apart = 1 < len(problem.X) <= MOST_STRIPS and max(X.counts) == 1
        self._matrices = [self._matrix(0, (piece,), X.word) for piece in problem.X] if apart else [X]
        self._matrices.append(self._matrix(1, problem.y))
        if problem.weights is not None:
            self._matrices.append(self._matrix(2, (problem.weights,))._replace(counts=[1]))

    def _matrix(self, role: int, pieces: Pieces, word: np.dtype | None = None) -> _Matrix:
        first = pieces[0]
        if word is None:
            word = FLOAT32 if self.model.work == FLOAT32 else exact_type(pieces)
        by_column = len(pieces) > 1 or (first.shape[-1] > 1 and 0 < first.strides[-2] < first.strides[-1])
        plain = len(pieces) == 1 and _is_plain(first, word) and first.flags.c_contiguous and first.flags.aligned
        in_place = plain and not by_column and first.shape[:-2] == self.batch and first.size >= WORTH_VIEWING
        lines = whole_lines(first.reshape(-1)) if in_place else (None, 0)
        return _Matrix(role, pieces, word, [word_count(piece, word) for piece in pieces], by_column, *lines)

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        return np.full(self.fits, self.n) if self.grouping is None else self.grouping.cuts[-1]

    def count(self, fits: np.ndarray) -> np.ndarray:
        """The number of rows of each fit, usable or not."""
        return self._counts[fits]

    def stage(
        self, fits: np.ndarray, skip: np.ndarray, count: np.ndarray, targets: slice | np.ndarray, capacity: int
    ) -> tuple[Block, int]:
        """`count` rows of each fit from row `skip` on, end to end, with room for `capacity` rows.

        Also gives the row at which they start: a view cannot overhang the data, so the last block starts early.
        What is not a view of the data belongs to the calling thread, and its next call overwrites it.
        """
        neighbours = isinstance(targets, slice) and fits[-1] - fits[0] == len(fits) - 1
        read: functools.partial[np.ndarray]
        if self.grouping is None:
            lead: tuple[int, ...] = (len(fits), int(count[0]))
            read = functools.partial(self._from_stack, fits, neighbours, slice(skip[0], skip[0] + lead[1]))
            first_row = int(fits[0] * self.n + skip[0]) if neighbours else None
        else:
            lead, rows = (int(count.sum()),), self.grouping.rows(fits, skip, count)
            read = functools.partial(_from_rows, rows, _dense_span(rows))
            first_row = int(rows.start) if isinstance(rows, slice) and isinstance(targets, slice) else None

        total = math.prod(self.batch) * self.n
        early = 0 if first_row is None or total < capacity else max(first_row + capacity - total, 0)

        def place(name: int, matrix: _Matrix) -> tuple[list[np.ndarray], int, Format]:
            columns = targets if matrix.role == 1 else slice(0, width(matrix.pieces))
            size = columns.stop - columns.start if isinstance(columns, slice) else 1
            form = Format(matrix.role, size, matrix.by_column and size > 1)
            length = capacity * size + (0 if form.by_column else SLACK)
            if first_row is not None and matrix.lines is not None and size == matrix.pieces[0].shape[-1]:
                start, line = matrix.lead + (first_row - early) * size, ALIGNMENT // matrix.word.itemsize
                begin = min(start, len(matrix.lines) - length) // line * line
                if begin >= 0 and start - begin <= SLACK and total >= capacity:
                    return [matrix.lines[begin:][:length]], start - begin, form
            buffers = [self._buffer((name, i), length, matrix.word) for i in range(max(matrix.counts))]
            views = [
                as_matrix(buffer, capacity, form)[early:][: math.prod(lead)].reshape(*lead, size) for buffer in buffers
            ]
            if not isinstance(columns, slice):
                columns = columns[:, None] if self.grouping is None else np.repeat(columns, count)
            first = 0
            for piece, words in zip(matrix.pieces, matrix.counts):
                _copy_piece(views, read, piece, words, columns, first)
                first += piece.shape[-1]
            return buffers, 0, form

        words, offsets, formats = zip(*itertools.starmap(place, enumerate(self._matrices)))
        return Block(list(words), list(offsets), formats), early

    def _buffer(self, name: tuple[int, int], length: int, dtype: np.dtype) -> np.ndarray:
        """An aligned array that this thread reuses until the call is over."""
        size, buffers = length * dtype.itemsize, vars(self._buffers).setdefault("buffers", {})
        if name not in buffers or len(buffers[name]) < size:
            buffers[name] = aligned_zeros(size, np.dtype(np.uint8))
        return buffers[name][:size].view(dtype)

    def _from_stack(
        self,
        fits: np.ndarray,
        neighbours: bool,
        rows: slice,
        piece: np.ndarray,
        columns: slice | np.ndarray,
        _: np.ndarray,
    ) -> np.ndarray:
        """(fits or 1, rows, columns). Neighbouring fits are a view wherever the strides allow one."""
        batch = piece.shape[:-2]
        if isinstance(columns, slice):
            if math.prod(batch) == 1:
                return piece[(*[0] * len(batch), None, rows, columns)]
            if neighbours and batch == self.batch and (len(batch) == 1 or piece.flags.c_contiguous):
                return piece.reshape(math.prod(batch), *piece.shape[-2:])[fits[0] : fits[-1] + 1, rows, columns]
        member = [index % size for index, size in zip(np.unravel_index(fits, self.batch), batch)] if batch else []
        if isinstance(columns, slice):
            return piece[(*member, rows, columns)]
        return piece.swapaxes(-1, -2)[(*member, columns[:, 0], rows)][..., None]


def aligned_zeros(length: int, dtype: np.dtype) -> np.ndarray:
    return aligned(np.zeros(length + ALIGNMENT, dtype))


def aligned(raw: np.ndarray) -> np.ndarray:
    """A view that XLA reads in place, which is `ALIGNMENT` elements shorter."""
    return raw[-raw.__array_interface__["data"][0] % ALIGNMENT // raw.itemsize :][: len(raw) - ALIGNMENT]


def _dense_span(rows: slice | np.ndarray) -> slice:
    """The rows from the first of these to the last, if these are most of them, and else none."""
    span = slice(0, 0) if isinstance(rows, slice) or not len(rows) else slice(rows.min(), rows.max() + 1)
    return span if isinstance(rows, slice) or span.stop - span.start <= 2 * len(rows) else slice(0, 0)


def _from_rows(
    rows: slice | np.ndarray, span: slice, piece: np.ndarray, columns: slice | np.ndarray, room: np.ndarray
) -> np.ndarray:
    """(rows, columns), which is `room` itself if they could be gathered straight into it."""
    if not isinstance(columns, slice):
        return piece[np.r_[rows], columns][:, None]
    piece = piece[:, columns]
    # `take` is the fastest gather, but it would first copy the whole of an array with gaps.
    if isinstance(rows, slice) or not piece.flags.c_contiguous:
        return piece[rows]
    # Read in order, a span reaches the cache several times as fast as when its rows are asked for one by one.
    np.asarray(piece[span]).reshape(-1).view(np.uint8)[::ALIGNMENT].max(initial=0)
    return piece.take(rows, 0, room if _is_plain(piece, room.dtype) and room.flags.c_contiguous else None, "clip")


def _copy_piece(
    views: list[np.ndarray],
    read: functools.partial[np.ndarray],
    piece: np.ndarray,
    words: int,
    columns: slice | np.ndarray,
    first: int,
) -> None:
    """Copy the chosen `columns` that lie in `piece`, which starts at column `first`, into the words `views`."""
    size, mask = piece.shape[-1], np.True_
    if isinstance(columns, slice):
        start, stop = max(columns.start, first), min(columns.stop, first + size)
        if start >= stop:
            return
        views = [view[..., start - columns.start : stop - columns.start] for view in views]
        values = read(piece, slice(start - first, stop - first), views[0])
    else:
        mask = ((columns >= first) & (columns < first + size))[..., None]
        values = read(piece, np.clip(columns - first, 0, size - 1), views[0])
    plain = words == 1 and type(values) is np.ndarray and values.dtype.kind != "V"
    parts = (values,) if plain else to_words(values, views[0].dtype, words)
    for view, part in zip(views, (*parts, 0, 0)):
        np.copyto(view, part, "unsafe", mask if mask.ndim else True)


def whole_lines(flat: np.ndarray) -> tuple[np.ndarray, int]:
    """`flat` with the rest of its first and last cache line, and where it starts in them.

    Memory is mapped in whole lines, so those few bytes can be read. Like all padding, they are masked and never used.
    """
    size = flat.itemsize
    lead = flat.ctypes.data % ALIGNMENT // size
    first = as_strided(flat, (lead + 1,), (-size,), writeable=False)[lead:]
    return as_strided(
        first, (lead + len(flat) + -(lead + len(flat)) % (ALIGNMENT // size),), (size,), writeable=False
    ), lead


def _is_plain(values: np.ndarray, word: np.dtype) -> bool:
    return values.dtype == word and not isinstance(values, np.ma.MaskedArray)


def as_matrix(flat: np.ndarray, rows: int, form: Format) -> np.ndarray:
    """The view (rows, columns) of a block's word."""
    flat = flat[: rows * form.columns]
    return flat.reshape(form.columns, rows).T if form.by_column else flat.reshape(rows, form.columns)
