"""Pickles that the first release wrote still load, and say what they said then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from jaxlsq import Fit, Moments, Regression
from tests.stored import cases

FOLDER = Path(__file__).parent / "format1"
RECORDED = json.loads((FOLDER / "answers.json").read_text())


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_as_recorded(name, result):
    assert type(result) is (Fit if name in cases.FITS else Moments if name in cases.MOMENTS else Regression)
    found = cases.answers(name, result)
    tolerance = 1e-4 if name.endswith(("jax", "float32")) else 1e-8
    for key, expected in RECORDED[cases.heading(name)].items():
        if isinstance(found[key], str | list):
            assert found[key] == expected, key
        else:
            assert np.shape(found[key]) == np.shape(expected), key
            np.testing.assert_allclose(found[key], expected, tolerance, tolerance / 10, err_msg=key)


@pytest.mark.parametrize("name", cases.NAMES)
def test_an_old_result_answers_as_it_did(name):
    result = load(name)
    assert_as_recorded(name, result)
    assert repr(result).startswith(type(result).__name__)
    assert_as_recorded(name, pickle.loads(pickle.dumps(result)))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_every_protocol_loads(protocol):
    for name, result in zip(["hc3", "moments"], load(f"protocol{protocol}"), strict=True):
        assert_as_recorded(name, result)


def test_old_moments_add_to_new_ones():
    X, y = cases.X, cases.y
    total = load("moments") + cases.moments(X + 1, 2 * y)
    root = np.sqrt(np.append(cases.WEIGHTS, np.ones(cases.N)))
    design = np.c_[np.ones(2 * cases.N), np.r_[X, X + 1]]
    expected = np.linalg.lstsq(design * root[:, None], np.append(y, 2 * y) * root)[0]
    np.testing.assert_allclose(total.solve().params, expected, 1e-9)


def test_old_options_and_test_results_load():
    old, new = load("small_values"), cases.small_values()
    assert list(map(type, old)) == list(map(type, new))
    assert old[0].ids == "firm" and old[1].ids.tolist() == [0, 1, 0] and old[2] == new[2] and old[3] is new[3]
    for before, now in zip(old[4:], new[4:]):
        np.testing.assert_allclose(before, now, 1e-9)
