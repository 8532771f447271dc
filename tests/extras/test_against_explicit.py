"""Every option, alone and with the others, gives the fit with explicit dummies, controls and repeated rows."""

import itertools

import jax
import numpy as np
import pytest

from jaxlsq import fit, fit_groups
from tests.extras.explicit import KINDS, assert_same, cov_of, explicit, panel, pick, ways_of

NAMES = ("absorb", "controls", "counts", "weights")
OPTIONS = [names for size in range(1, 5) for names in itertools.combinations(NAMES, size) if names != ("weights",)]
STACKED = [(NAMES, "HC2"), (("controls",), "one-way"), (("controls", "counts"), "HC3")]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def chosen(data, names):
    return {name: getattr(data, name) for name in names}


def needed(options):
    return {name: value for name, value in options.items() if name in ("absorb", "controls")}


@pytest.mark.parametrize("levels", [(9, 5), slow((9,)), slow((4, 9, 3))], ids=len)
@pytest.mark.parametrize("kind", KINDS)
def test_one_fit(rng, kind, levels):
    data = panel(rng, 150, levels=levels)
    ways = ways_of(kind, data)
    for names in OPTIONS if len(levels) == 2 else [("absorb",), NAMES]:
        options = chosen(data, names)
        found = fit(data.X, data.y, **options, cov=cov_of(kind, ways))
        expected = explicit(data.X, data.y, **options, kind=kind, ways=ways)
        assert_same(found, expected)
        residuals = found.residuals(data.X, data.y, **needed(options))
        np.testing.assert_allclose(residuals[expected.rows], expected.residuals, atol=1e-9)


@pytest.mark.parametrize(
    ("way", "names", "kinds"),
    [
        ("numpy", NAMES, "two-way HC3 HAC"),
        slow("numpy", ("absorb",), "two-way HC3 HAC"),
        slow("numpy", ("controls",), "two-way HC3"),
        slow("numpy", ("counts",), "two-way HC3 HAC"),
        slow("blocks", NAMES, "two-way HC3 HAC"),
        slow("jit", NAMES, "two-way"),
        slow("gpu", ("absorb", "counts"), "HAC"),
    ],
    ids=str,
)
def test_groups_with_targets_that_miss_their_own_rows(rng, engine, float64, way, names, kinds):
    data, groups = panel(rng, 900), rng.choice([-1, 0, 1, 3, 4], 900, p=[0.05, 0.15, 0.5, 0.15, 0.15])
    Y = np.column_stack([data.y, data.y[::-1]])
    for values in (data.X[:, 0], Y[:, 0], Y[:, 1], data.controls[:, 1]):
        values[rng.random(900) < 0.03] = np.nan
    data.absorb[1][rng.random(900) < 0.03] = -1
    engine.use("gpu" if way == "gpu" else None, block=None if way in ("numpy", "jit") else 2048)
    options = chosen(data, names)
    for kind in kinds.split():
        y, ways = Y if kind == "two-way" else Y[:, :1], ways_of(kind, data)

        def run(X, y, groups, options, cov):
            settings = {"num_groups": 5, "missing": "drop", "multi_target": True, "cov": cov or kind}  # noqa: B023
            found = fit_groups(X, y, groups, **options, **settings)
            return found, found.residuals(X, y, groups, **needed(options))

        cov = None if kind.startswith("HC") else cov_of(kind, ways)
        found, residuals = (run if way in ("numpy", "blocks") else jax.jit(run))(data.X, y, groups, options, cov)
        assert not found.nobs[2].any() and np.isnan(residuals[groups < 0]).all()
        for group, target in itertools.product((0, 1, 3, 4), range(y.shape[1])):
            own = np.flatnonzero(groups == group)
            expected = explicit(
                data.X[own], y[own, target], **pick(options, own), kind=kind, ways=[w[own] for w in ways]
            )
            assert_same(found[group, target], expected)
            np.testing.assert_allclose(residuals[own[expected.rows], target], expected.residuals, atol=1e-9)


@pytest.mark.parametrize(
    ("way", "shared", "cases"),
    [
        ("numpy", NAMES, STACKED),
        slow("numpy", (), STACKED),
        slow("numpy", ("controls",), STACKED),
        slow("blocks", (), STACKED),
        slow("blocks", NAMES, STACKED),
        slow("jit", NAMES, STACKED[2:]),
        slow("vmap", (), STACKED[:1]),
        slow("gpu", NAMES, [(NAMES, "nested")]),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_stacks_that_share_some_arrays(rng, engine, float64, way, shared, cases):
    data = panel(rng, 2, 5, 90)
    engine.use("gpu" if way == "gpu" else None, block=2048 if way in ("blocks", "gpu") else None)
    for names, kind in cases:
        own, common = chosen(data, set(names) - set(shared)), pick(chosen(data, set(names) & set(shared)), (0, 0))
        ways = ways_of(kind, data) if kind != "nested" else (np.broadcast_to(common["absorb"][0], data.y.shape),)

        def run(X, y, own, ways):
            found = fit(X, y, **own, **common, cov=cov_of(kind, ways))  # noqa: B023
            return found, found.predict(X, **needed(own | common))  # noqa: B023

        call = {"numpy": run, "blocks": run, "vmap": jax.jit(jax.vmap(run))}.get(way, jax.jit(run))
        found, fitted = call(data.X, data.y, own, ways)
        again = found[::-1, 3].predict(data.X[::-1, 3], **needed(pick(own, np.s_[::-1, 3]) | common))
        np.testing.assert_allclose(again, fitted[::-1, 3], 1e-12)
        for at in [(0, 0), (1, 2), (1, 4)]:
            expected = explicit(
                data.X[at], data.y[at], **pick(own, at), **common, kind=kind, ways=[w[at] for w in ways]
            )
            assert_same(found[at], expected)
            np.testing.assert_allclose((data.y - fitted)[at][expected.rows], expected.residuals, atol=1e-9)


@pytest.mark.parametrize(
    ("intercept", "gaps"), [(True, "none"), slow(False, "none"), slow(True, "shared"), slow(True, "own")]
)
def test_a_scan_of_genotypes(rng, engine, intercept, gaps):
    data = panel(rng, 120)
    G = rng.binomial(2, rng.uniform(0.1, 0.99, (70, 1)), (70, 120)).astype(np.int8)
    G[5], G[6], data.controls[:, 1] = 2, G[7], G[7]
    if gaps == "shared":
        data.y[3], data.controls[8, 0] = np.nan, np.nan
    G = np.ma.array(G, mask=rng.random(G.shape) < 0.02) if gaps == "own" else G
    engine.use(block=4096)
    found = fit(G[..., None], data.y[None], controls=data.controls, intercept=intercept, missing="drop")
    aliased = [6, 7] + [5] * intercept
    assert np.isnan(found.pvalues[aliased]).all() and (found.status[aliased] == 1).all()
    for variant in set(range(70)) - set(aliased):
        x = np.ma.filled(G[variant, :, None].astype(float), np.nan)
        if np.nanstd(x):
            assert_same(found[variant], explicit(x, data.y, controls=data.controls, intercept=intercept))


@pytest.mark.parametrize("shared", [False, True])
def test_a_ridge_penalises_only_the_slopes(rng, shared):
    data = panel(rng, 80, p=3)
    X = np.stack([data.X, data.X[::-1]]) if shared else data.X[None]
    found = fit(X, data.y[None], absorb=data.absorb, controls=data.controls, counts=data.counts, ridge=7.0)[0]
    A = np.column_stack([*(codes[:, None] == np.unique(codes) for codes in data.absorb), data.controls, data.X])
    A, y = A.repeat(data.counts, 0), data.y.repeat(data.counts)
    inverse = np.linalg.pinv(np.vstack([A, 7**0.5 * np.eye(A.shape[1])[-3:]]), rtol=1e-11)[:, : len(y)]
    np.testing.assert_allclose(found.params, (inverse @ y)[-3:], 1e-9)
    np.testing.assert_allclose(found.sse, ((y - A @ inverse @ y) ** 2).sum(), 1e-9)
    np.testing.assert_allclose(found.df_resid, len(y) - np.trace(A @ inverse), 1e-9)


def test_a_ridge_with_more_columns_than_rows(rng):
    X, y, codes, counts = rng.normal(size=(12, 30)), rng.normal(size=12), np.arange(12) % 3, 1 + np.arange(12) % 2
    found = fit(X, y, absorb=codes, counts=counts, ridge=2.0)
    A = np.column_stack([np.eye(3)[codes], X]).repeat(counts, 0)
    inverse = np.linalg.pinv(np.vstack([A, 2**0.5 * np.eye(33)[3:]]))[:, :18]
    np.testing.assert_allclose(found.params, (inverse @ y.repeat(counts))[3:], 1e-8)
    np.testing.assert_allclose(found.df_resid, 18 - np.trace(A @ inverse), 1e-9)


@pytest.mark.parametrize("kind", ["HAC", "one-way", "two-way"])
@pytest.mark.parametrize("names", [(), slow(("weights", "counts")), slow(NAMES)], ids=len)
def test_a_long_fit_is_read_by_stretches(rng, engine, kind, names):
    data = panel(rng, 700)
    data.y[rng.random(700) < 0.1], data.y[200:300] = np.nan, np.nan
    options, ways = chosen(data, names), ways_of(kind, data)
    engine.use(block=2048)
    found = fit(data.X, data.y, **options, missing="drop", cov=cov_of(kind, ways))
    assert_same(found, explicit(data.X, data.y, **options, kind=kind, ways=ways))


@pytest.mark.slow
@pytest.mark.parametrize("platform", [None, "tpu"])
def test_float32_with_x64_off(rng, engine, variant, platform):
    engine.use(platform)
    data = panel(rng, 3, 200)
    X, y = data.X.astype(np.float32), data.y.astype(np.float32)
    options = pick(chosen(data, NAMES), 0)
    options |= {name: options[name].astype(np.float32) for name in ("controls", "weights")}
    found = variant(lambda X, y, options: fit(X, y, **options, cov="HC1"))(X, y, options)
    assert found.params.dtype == np.float32
    options |= {name: options[name].astype(float) for name in ("controls", "weights")}
    assert_same(found[1], explicit(X[1].astype(float), y[1].astype(float), **options, kind="HC1"), 1e-4)


@pytest.mark.parametrize("block", [None, 512])
def test_targets_that_share_their_rows_each_have_effects(rng, engine, block):
    data, groups = panel(rng, 400), np.arange(400) // 100
    Y = np.column_stack([data.y, data.y[::-1], data.weights])
    engine.use(block=block)
    found = fit_groups(data.X, Y, groups, absorb=data.absorb)
    expected = explicit(data.X[300:], Y[300:, 2], absorb=[codes[300:] for codes in data.absorb])
    np.testing.assert_allclose(
        found.residuals(data.X, Y, groups, absorb=data.absorb)[300:, 2], expected.residuals, atol=1e-9
    )
    np.testing.assert_allclose(
        found[3, 2].residuals(data.X, Y[:, 2], absorb=data.absorb)[300:], expected.residuals, atol=1e-9
    )
