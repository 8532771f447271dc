"""A regression's absorbed effects as a table, and the new rows that such a regression cannot predict."""

import dataclasses
from typing import Any

import numpy as np

from jaxlsq._api.fit import fit_groups
from jaxlsq._api.result import Fit
from jaxlsq._inference.uncertainty import resolution
from jaxlsq._input.arrays import Columns, known
from jaxlsq._input.numeric import as_floats, is_missing
from jaxlsq._input.words import epsilon
from jaxlsq._solve.solution import Status
from jaxlsq._tables.design import Predictors, read_observations, read_weights
from jaxlsq._tables.frames import Frame, Name, as_names, labels, new_frame, suggestion, take
lazy from jaxlsq._tables.result import Regression


def effects_table(result: Regression, factor: Name | None) -> Frame:
    extras, nuisance = result._extras, result._grouped._nuisance
    if extras is None or nuisance is None or not extras.absorb:
        raise ValueError("this regression absorbed no effects; write 'y ~ x | firm', or pass absorb=")
    names = [":".join(map(str, own)) for own in extras.absorb]
    name = names[0] if factor is None and len(names) == 1 else ":".join(map(str, as_names(factor, "factor")))
    if name not in names:
        raise ValueError(f"factor must name one of the absorbed factors, not {factor!r}; {suggestion(name, names)}")
    start, stop, table = nuisance.effects[names.index(name)].in_one_row(0)
    start, size = (np.broadcast_to(ends, result._grouped.sse.shape).ravel() for ends in (start, stop - start))
    fit = np.arange(len(size)).repeat(size)
    place = np.arange(len(fit)) + (start - (np.cumsum(size) - size))[fit]
    seen = ~np.isnan(table.effect[place])
    (group, response), place = np.divmod(fit[seen], len(result._variables.responses)), place[seen]

    keys, by = [take(key, group) for key in result._keys], [key.name for key in result._keys]
    values = {key.name: take(key, table.code[place]) for key in extras.levels[extras.absorb[names.index(name)]]}
    keys += [series for column, series in values.items() if column not in by]
    values = {"response": labels(result._variables.responses, response, result._backend)}
    return new_frame(
        keys, (values if result._variables.multi_target else {}) | {"effect": table.effect[place]}, result._backend
    )


@dataclasses.dataclass
class Probe:
    """A fit of a mixture of the aliased columns on the others. It is exact on every row in the span of those fitted."""

    fit: Fit
    mixture: dict[int, float]  # by position among the controls and then the predictors
    with_predictors: bool

    @classmethod
    def of(cls, result: Regression) -> Probe | None:
        """None if no column is aliased. A ridge predicts whatever its predictors are."""
        fit, extras, with_predictors = result._grouped, result._extras, result.fit._ridge is None
        assert fit._nuisance is not None and extras is not None
        parts = [] if fit._nuisance.coef is None else [fit._nuisance.coef]
        coef = np.concatenate([*parts, fit._solution.params], -1)[fit.status <= Status.ILL_CONDITIONED.value]
        if not len(aliased := np.flatnonzero(np.isnan(coef).any(0))):
            return None
        rows = result._kept_rows("predict")
        rows.check_unchanged()
        observed = read_observations(rows.frame, result._variables, rows.weights).without(rows.excluded)
        arrays = extras.arrays(rows.frame, result._variables)
        columns, used = _columns(observed.X, arrays), ~observed.X.void
        for values in observed.X.columns:
            used = used & ~is_missing(values)
        shares = np.random.default_rng(0).uniform(1, 2, len(aliased))
        mixture = {j: float(share) / _spread(columns[j][used]) for j, share in zip(aliased.tolist(), shares)}
        probe = cls(fit, mixture, with_predictors)
        mixed = probe._mixed(columns)
        probe.fit = fit_groups(
            probe._design(observed.X), Columns(np.where(used & ~is_missing(y), mixed, np.nan) for y in observed.y),
            rows.codes, num_groups=rows.groups, weights=read_weights(rows.frame, rows.weights), **arrays,
            intercept=result._variables.intercept, missing="drop", multi_target=True,
        )  # fmt: skip
        return probe

    def _design(self, X: Predictors) -> Any:
        return (X if self.with_predictors else X._replace(columns=[])).matrix()

    def _mixed(self, columns: list[np.ndarray]) -> np.ndarray:
        return sum(weight * as_floats(columns[j]) for j, weight in self.mixture.items())  # type: ignore[return-value]

    def spans(self, X: Predictors, arrays: dict[str, Any], codes: np.ndarray) -> np.ndarray:
        """(rows, responses)"""
        columns = _columns(X, arrays)
        excess = self._mixed(columns)[:, None] - self.fit.predict(self._design(X), codes, **arrays)
        rounding = sum(
            max(epsilon(columns[j].dtype), resolution(self.fit)) * weight * abs(as_floats(columns[j]))
            for j, weight in self.mixture.items()
        )
        return abs(excess) <= resolution(self.fit) ** 0.4 + 16 * np.asarray(rounding)[:, None]


def _columns(X: Predictors, arrays: dict[str, Any]) -> list[np.ndarray]:
    return [*(arrays["controls"] or ()), *X.columns]


def _spread(values: np.ndarray) -> float:
    numbers = known(as_floats(values))
    return float(numbers.std() or abs(numbers).max() or 1) if len(numbers) else 1.0
