"""One block of NumPy rows on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlsq._engine.blocks import call, padded
from jaxlsq._engine.staging import Block, Format, HostRows
from jaxlsq._input.types import Array, Model, Rows
from jaxlsq._kernels.plan import Plan
from jaxlsq._layouts.layout import Kernel
from jaxlsq._layouts.ordering import Segments
from jaxlsq._layouts.source import Choice, Source, Strip, Strips


class Shape(NamedTuple):
    """What a block is compiled for."""

    fits: int
    rows: int
    length: int  # rows per tile
    single: bool
    plan: Plan


def run(
    kernel: Kernel,
    data: HostRows,
    fits: Array,
    skip: Array,
    count: Array,
    targets: Any,
    state: Any,
    shape: Shape,
    model: Model,
) -> Any:
    """Run `kernel` on `count` rows of each fit, from row `skip` on."""
    block, early = data.stage(fits, skip, count, targets, shape.rows)
    places = np.zeros(shape.fits + 1 + len(block.offsets), np.int32)
    np.cumsum(count, out=places[1 : len(count) + 1])
    places[len(count) + 1 :] = places[len(count)]
    places[: shape.fits + 1] += early
    places[shape.fits + 1 :] = block.offsets
    state = jax.tree.map(lambda leaf: padded(leaf, shape.fits), state)
    return call(_on_block, (kernel, model, shape, block.formats), block.words, places, state)


def _on_block(options: tuple[Kernel, Model, Shape, tuple[Format, ...]], words: Any, places: Array, state: Any) -> Any:
    """`places` holds the bounds of the fits, and then the offset of each strip."""
    kernel, model, shape, formats = options
    bounds, rows = places[: shape.fits + 1], as_rows(Block(words, list(places[shape.fits + 1 :]), formats), shape.rows)
    source = Source(rows, Segments(bounds[:-1], jnp.diff(bounds)), (), shape.length, shape.single, shape.plan)
    everything = Choice(jnp.int32(0), shape.fits, jnp.int32(0), rows.y[0].shape[-1])
    return kernel(source.layout(everything, shape.plan.block), state, model)


def as_rows(block: Block, capacity: int) -> Rows:
    def words(matrix: int) -> tuple[Strips, ...]:
        strips = [
            [Strip(flat, offset, form.columns, form.by_column) for flat in flats]
            for flats, offset, form in zip(*block)
            if form.matrix == matrix
        ]
        return tuple(Strips(list(parts), capacity) for parts in zip(*strips))

    return Rows(words(0), words(1), *words(2))
