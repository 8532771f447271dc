"""The rows of one group, with their fit and residuals."""

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from jaxlsq._input.numeric import as_floats
from jaxlsq._input.text import shown
from jaxlsq._tables.design import read_observations
from jaxlsq._tables.frames import select
from jaxlsq._tables.plots import layout
from jaxlsq._tables.plots.layout import COLOUR, PLAIN
from jaxlsq._tables.plots.selection import Selection, evenly_spaced
from jaxlsq._tables.predictions import extra_arrays, fitted_values

MAX_POINTS = 50_000
FIT_COLOUR = "#c2452d"


def draw(chosen: Selection, group: int) -> Figure:
    """A row of two panels per response."""
    result, count = chosen.result, len(chosen.responses)
    kept, variables = result._kept_rows("the plot of one group"), result._variables
    kept.check_unchanged()
    rows = np.flatnonzero(kept.codes == group)
    rows = rows[evenly_spaced(len(rows), MAX_POINTS)]
    frame = select(kept.frame, [*variables.columns, *(result._extras.columns if result._extras else ())])[rows]
    design = read_observations(frame, variables, None)
    all_fitted = fitted_values(result, design.X, np.full(len(rows), group), extra_arrays(result, frame))

    figure, grid = plt.subplots(count, 2, figsize=(9.5, 1.2 + 2.6 * count), layout="constrained", squeeze=False)
    few = np.clip(300 / max(len(rows), 1), 0.15, 1)
    dots = {"color": COLOUR, "markersize": 2 + 2.5 * few, "alpha": 0.8 * few, "markeredgewidth": 0}
    for axes in grid.flat:
        axes.locator_params("x", nbins=6)
    for (left, right), response in zip(grid, chosen.responses):
        fitted, y = all_fitted[:, response], as_floats(design.y[response])
        x, label = fitted, "fitted"
        if len(variables.terms) == 1 and not variables.partialled:
            x, label = design.X.columns[0], shown(variables.terms[0])
            x = x if x.dtype.kind == "M" else as_floats(x)
        left.plot(x, y, "o", **dots)
        line = np.argsort(x)
        left.plot(x[line], fitted[line], color=FIT_COLOUR)
        layout.wrap(left.set_xlabel(label, **PLAIN), 3.5)
        layout.wrap(left.set_ylabel(chosen.response_name(response), **PLAIN), 2.2)
        layout.format_dates(left, x)
        right.plot(fitted, y - fitted, "o", **dots)
        right.axhline(0, color=FIT_COLOUR)
        right.set(xlabel="fitted", ylabel="residual")
    return figure
