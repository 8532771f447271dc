"""`fit[index]`, and members picked with `jax.tree.map`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

from jaxlsq import Status, fit, fit_groups, fit_rolling, moments, ridge_cv

N = 24
RNG = np.random.default_rng(0)
X, Y, CODES = RNG.normal(size=(N, 2)), RNG.normal(size=(N, 4)), np.arange(N) % 3
STACK = RNG.normal(size=(3, N, 2)), RNG.normal(size=(3, N, 4))
GAPS = np.where(np.arange(N)[:, None] == np.arange(4), np.nan, Y)
FITS = {
    "targets": lambda: fit(X, Y),
    "stack of targets": lambda: fit(*STACK, cov="HC1"),
    "groups": lambda: fit_groups(X, Y[:, 0], CODES),
    "groups of targets": lambda: fit_groups(X, Y, CODES),
    "gaps": lambda: fit_groups(X, GAPS, CODES, missing="drop"),
    "windows": lambda: fit_rolling(X, Y, 6),
    "decay": lambda: fit_rolling(X, Y, halflife=4),
    "ridge": lambda: fit(X, Y, ridge=2.0),
    "ridge_cv": lambda: ridge_cv(X, Y, [0.1, 30.0]),
    "dual": lambda: fit(Y.T, Y[:4], ridge=2.0),
    "three axes": lambda: jax.tree.map(
        lambda *leaves: np.stack(leaves), *(moments(X, Y + shift, CODES).solve() for shift in (0, 1))
    ),
}
FIELDS = ("params", "ridge", "sse", "r2", "adj_r2", "nobs", "rank", "df_resid", "status")


@functools.cache
def made(name):
    return FITS[name]()


def indices(shape):
    """Any mixture of what NumPy takes, right or wrong for this shape."""
    positions = arrays.arrays(int, st.sampled_from([(0,), (1,), (2,), (2, 1)]), elements=st.integers(-2, 2))
    masks = arrays.arrays(bool, st.sampled_from([shape, shape[:1], shape[-1:], shape[-2:]]))
    entry = st.one_of(st.integers(-2, 3), st.slices(4), st.none(), st.just(...), positions, masks)
    return st.lists(entry, max_size=len(shape) + 1).map(tuple)


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(data=st.data())
def test_any_index_picks_what_numpy_picks(name, data):
    whole = made(name)
    index = data.draw(indices(whole.sse.shape))
    try:
        chosen = np.arange(whole.sse.size).reshape(whole.sse.shape)[index]
    except IndexError:
        with pytest.raises(IndexError, match="batch of fits of shape"):
            whole[index]
        return
    part = whole[index]
    for field in FIELDS + (("stderr", "cov") if not whole.ridge.any() else ()):
        values = getattr(whole, field)
        expected = values.reshape(-1, *values.shape[whole.sse.ndim :])[chosen]
        assert_allclose(getattr(part, field), expected, 1e-12, strict=True, err_msg=field)


def test_one_target_is_the_fit_of_that_column():
    for name, alone, rows in [
        ("targets", fit(X, Y[:, 3]), (X,)),
        ("stack of targets", fit(STACK[0], STACK[1][..., 3], cov="HC1"), STACK[:1]),
        ("groups of targets", fit_groups(X, Y[:, 3], CODES), (X, CODES)),
        ("gaps", fit_groups(X, GAPS[:, 3], CODES, missing="drop"), (X, CODES)),
        ("windows", fit_rolling(X, Y[:, 3], 6), (X,)),
    ]:
        member = made(name)[..., 3]
        assert jax.tree.structure(member) == jax.tree.structure(alone)
        for method in ("predict", "predict_interval", "leverage"):
            assert_allclose(getattr(member, method)(*rows), getattr(alone, method)(*rows), 1e-8, strict=True)
        assert_allclose(member.f_test(), alone.f_test(), 1e-8)


def test_axes_keep_their_meaning_only_where_they_still_have_it():
    whole = made("groups of targets")
    lines = whole.intercept[..., None] + whole.coef @ X.T  # (groups, targets, rows)
    codes, rows, mask = CODES % 2, np.arange(N), np.eye(3, 4, dtype=bool)
    for part, groups, expected in [
        (whole[1], None, lines[1].T),
        (whole[1, 2], None, lines[1, 2]),
        (whole[1, [3, 0]], None, lines[1, [3, 0]].T),
        (whole[[2, 0]], codes, lines[[2, 0]][codes, :, rows]),
        (whole[1:, 1:3], codes, lines[1:, 1:3][codes, :, rows]),
        (whole[[True, False, True], 1], codes, lines[[0, 2], 1][codes, rows]),
        (whole[None], codes, lines[codes, :, rows][None]),
        (whole[:, None], None, lines[:, None].mT),
        (whole[..., None], None, lines[..., None, :]),
        (whole[mask], None, lines[mask]),
        (whole[[0, 1], [3, 2]], None, lines[[0, 1], [3, 2]]),
    ]:
        assert_allclose(part.predict(X, groups), expected, 1e-9, strict=True)
    # NumPy moves the axis of an array to the front when a slice parts it from an integer.
    assert_allclose(made("three axes")[0, :, [3, 1]].predict(X, CODES), lines[CODES, :, rows].T[[3, 1]], 1e-8)


def test_a_single_fit_takes_its_own_mask():
    one = made("targets")[0]
    assert one[one.ok].params.shape == (1, 3) and one[~one.ok].params.shape == (0, 3)
    assert_array_equal(made("targets")[True].predict(X), made("targets").predict(X)[None], strict=True)
    with pytest.raises(IndexError, match="whole index"):
        made("targets")[True, [0]]


def test_windows_stay_aligned_with_their_rows():
    whole = made("windows")
    assert_allclose(whole[-1].predict(X), fit(X[-6:], Y[-6:]).predict(X), 1e-8)
    assert_allclose(whole[10:].predict(X[10:], lag=1)[1:], whole.predict(X, lag=1)[11:])
    for index in (np.s_[::-1], np.s_[::2], [7, 9, 8], [-1, 0]):
        assert_allclose(whole[index].predict(X[index]), whole.predict(X)[index])
        with pytest.raises(ValueError, match="skipped or reordered"):
            whole[index][:2].predict(X[index][:2], lag=1)


def test_the_names_of_targets_follow_them():
    y = pd.DataFrame(Y, columns=list("abcd"))
    part = fit(X, y)[[2, 0]]
    assert_allclose(part.residuals(X, y[["c", "a"]]), made("targets").residuals(X, Y)[:, [2, 0]])
    with pytest.raises(ValueError, match="that order"):
        part.residuals(X, y[["a", "c"]])


@pytest.mark.slow
def test_indexing_under_jit_vmap_and_grad(x64):
    whole = made("groups of targets")
    placed, expected = jax.device_put(whole), whole.predict(X, CODES)
    close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-5)
    assert isinstance(placed[1, 2].params, jax.Array) and isinstance(whole[jnp.array([1])].params, np.ndarray)
    close(jax.jit(lambda f: f[:, 3].predict(X, CODES))(placed), expected[:, 3])
    close(jax.jit(jax.vmap(lambda i: whole[:, i].predict(X, CODES)))(jnp.array([3, -4])), expected.T[[3, 0]])
    close(jax.jit(lambda f, i: f[i, 1:].stderr)(placed, jnp.array([2, 0])), whole.stderr[[2, 0], 1:])
    slope = jax.grad(lambda y: fit(X, y)[3].coef[0])(jnp.asarray(Y))
    close(slope, np.outer(np.linalg.pinv(np.c_[np.ones(N), X])[1], np.arange(4) == 3))


def test_an_index_out_of_range_never_gives_another_member():
    placed = jax.device_put(made("groups of targets"))
    for index in (3, (0, -5), jnp.array([0, 3]), "params", 1.0):
        with pytest.raises(IndexError):
            placed[index]
    for member in jax.jit(lambda f, i: (f[i], f[0, i]))(placed, 4):
        assert np.isnan(member.params).all() and np.isnan(member.predict(X)).all()
        assert (member.status == Status.TOO_FEW_ROWS).all()
    with pytest.raises(TypeError, match="traced mask"):
        jax.jit(lambda f: f[f.ok])(placed)


def test_tree_map_gives_the_member_or_an_error():
    for name in ("targets", "groups"):
        whole = jax.device_put(made(name))
        member = jax.tree.map(lambda leaf: leaf[2], whole)
        assert_array_equal(member.stderr, whole[2].stderr)
        assert_array_equal(member.predict(X), whole[2].predict(X), strict=True)
    with pytest.raises(IndexError):
        jax.tree.map(lambda leaf: leaf[3], made("targets"))
    for index in (0, np.s_[:, 0]):
        with pytest.raises(ValueError, match=r"fit\[index\]"):
            jax.tree.map(lambda leaf, index=index: leaf[index], made("groups of targets")).predict(X, CODES)


def test_a_fit_is_not_taken_for_a_sequence():
    whole = made("targets")
    assert np.array([whole, whole]).shape == (2,) and not np.iterable(whole) and not pd.api.types.is_list_like(whole)
    assert pd.Series({"a": whole})["a"] is whole and bool(whole[:0])
