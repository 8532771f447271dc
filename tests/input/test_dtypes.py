"""Every numeric type is read exactly, and decides the type of the result."""

from decimal import Decimal
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlsq import Status, fit
from jaxlsq._input.words import to_words, word_count
from tests.oracle import D_X, D_Y, digits, exact_fit


@pytest.mark.parametrize("dtype", ["f8", ">f8", "g", "i1", "u1", "i2", ">i4", "i8", "u8", object])
def test_wide_floats_and_integers_give_float64(dtype, x64):
    result = fit(D_X.astype(dtype), D_Y.astype(dtype))
    assert type(result.params) is np.ndarray
    assert (result.params.dtype, result.compute_dtype) == (np.float64, np.float64)
    np.testing.assert_allclose(result.params, [1.4, 0.8], rtol=1e-14)
    assert jax.config.jax_enable_x64 == x64


@pytest.mark.parametrize("dtype", ["f4", ">f4", "f2", jnp.bfloat16])
def test_narrow_floats_give_float32(dtype, x64):
    result = fit(D_X.astype(dtype), D_Y.astype(dtype), ridge=1e-30)
    assert result.compute_dtype == np.float64
    np.testing.assert_array_equal(result.params, np.float32([1.4, 0.8]), strict=True)
    for name in ("intercept", "coef", "sse", "r2", "adj_r2", "df_resid", "ridge"):
        assert getattr(result, name).dtype == np.float32, name


def test_booleans_count_as_zero_and_one():
    np.testing.assert_allclose(fit(D_X > 2, D_Y, weights=D_X > 0).params, [2.5, 2])


def test_any_jax_argument_gives_jax_in_the_promoted_type(x64):
    widest = np.float64 if x64 else np.float32
    X, y = np.float32(D_X), np.float32(D_Y)
    for result, dtype in [
        (fit(jnp.asarray(X), y), np.float32),
        (fit(jnp.asarray(X), D_Y), widest),
        (fit(X, y, weights=jnp.ones(5, np.float32)), np.float32),
        (fit(jnp.arange(5), y), np.float32),
        (fit(jnp.arange(5), D_Y.astype(int)), widest),
    ]:
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))
        assert result.params.dtype == dtype
        np.testing.assert_allclose(result.params, [1.4, 0.8], rtol=1e-6)


def test_concrete_data_beside_jax_data_is_centred_before_it_is_rounded():
    times, y = 1.7e9 + D_X, jnp.asarray(D_Y, np.float32)
    for result in (fit(times, y), jax.jit(lambda y: fit(times, y))(y)):
        assert result.ok
        assert digits(result.params, exact_fit(times, D_Y)) >= 6


@pytest.mark.parametrize(("dtype", "top"), [("i8", 2**63 - 1), ("i8", 4 - 2**63), ("u8", 2**64 - 1)])
def test_the_largest_integers_keep_their_last_digit(dtype, top):
    np.testing.assert_allclose(fit(np.array([top - i for i in range(5)], dtype), D_Y).coef, [-0.8], rtol=1e-13)


@pytest.mark.parametrize("word", ["float32", "float64"])
@pytest.mark.parametrize("dtype", ["i2", "i4", "u4", "i8", "u8", "f8"])
def test_words_add_up_to_the_data(dtype, word, rng):
    if dtype == "f8":
        values = rng.normal(size=50) * 10 ** rng.uniform(-9, 9, 50)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.append(rng.integers(low, high, 50, dtype), np.array([low, high], dtype))
    words = to_words(values, np.dtype(word), word_count(values, np.dtype(word)))
    assert {part.dtype.name for part in words} == {word}
    assert [sum(map(Fraction, parts)) for parts in np.transpose(words).tolist()] == values.tolist()


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_dates_count_in_days_since_1970(unit):
    dates = np.append(np.datetime64("2020-01-01") + np.arange(5).astype("m8[D]"), np.datetime64("NaT", "D")).astype(
        f"M8[{unit}]"
    )
    result = fit(dates, np.append(D_Y, 99), missing="drop")
    np.testing.assert_allclose(result.params, [1.4 - 0.8 * 18262, 0.8], rtol=1e-13)


def test_lists_with_decimals_and_none():
    result = fit([0, 1, 2, 3, 4, None], [Decimal(1), 3, 2.0, 5, Fraction(4), 99], missing="drop")
    np.testing.assert_allclose(result.params, [1.4, 0.8])


def test_a_list_is_one_column_beside_one_target():
    np.testing.assert_allclose(fit(D_X.tolist(), D_Y[:, None]).params, [[1.4, 0.8]])


def test_floats_in_an_object_array_keep_the_rank_tolerance_of_float64(rng):
    a, b, y = rng.normal(size=(3, 24)) + 1000
    assert fit(np.c_[a, b, a + b].astype(object), y).status == Status.RANK_DEFICIENT


@pytest.mark.parametrize("dtype", [float, int])
def test_a_mask_means_missing(dtype):
    X, y, mask = np.append(D_X, 5).astype(dtype), np.append(D_Y, 99).astype(dtype), np.arange(6) == 5
    for arguments in [(np.ma.array(X, mask=mask), y), (X, np.ma.array(y, mask=mask))]:
        assert fit(*arguments).status == Status.INVALID_INPUT
        np.testing.assert_allclose(fit(*arguments, missing="drop").params, [1.4, 0.8])
    np.testing.assert_allclose(fit(X, y, weights=np.ma.array(np.ones(6), mask=mask)).params, [1.4, 0.8])


def test_a_list_of_masked_arrays_keeps_its_masks():
    y = np.ma.array(np.append(D_Y, 99), mask=np.arange(6) == 5)
    np.testing.assert_allclose(fit(np.arange(6.0)[None, :, None], [y, y], missing="drop").params, [[1.4, 0.8]] * 2)
