"""What a pickle holds today, and the other ways in which a result travels."""

import copy
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import jaxlsq
from jaxlsq import HAC, Cluster, fit, fit_groups, moments, regress
from jaxlsq._stored.migrations import OLD_NAMES
from jaxlsq._tables import edits
from tests.stored import cases
from tests.stored.cases import CODES, TABLE, X, Y, y


def again(value):
    return pickle.loads(pickle.dumps(value))


def names_in(value):
    """The module and name of all that loading would import. Protocol 3 spells each out."""
    operations = pickletools.genops(pickle.dumps(value, 3))
    return {tuple(argument.split()) for operation, argument, _ in operations if operation.name == "GLOBAL"}


def assert_plain(value, *libraries):
    foreign = {name for name in names_in(value) if name[0].split(".")[0] not in ("builtins", "numpy", *libraries)}
    assert foreign == {("jaxlsq", "restore")}


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_pickle_is_plain_and_answers_as_the_result_did(name):
    result = cases.make(name)
    expected = cases.answers(name, result)
    assert_plain(result, *(["datetime", "pandas", "polars", "pyarrow"] if name in cases.REGRESSIONS else []))
    for twin in (again(result), copy.deepcopy(result)):
        assert_equal(*(jax.device_get(answers) for answers in (cases.answers(name, twin), expected)))


def test_options_and_test_results_are_plain_too():
    for value in [*cases.small_values(), Cluster(pd.Series(["a", None, "b"]))]:
        assert_plain(value, "pandas")
        assert type(again(value)) is type(value) and repr(again(value)) == repr(value)


def test_names_and_decay_are_kept():
    frame = pd.DataFrame(X, columns=["a", "b"])
    for result in (again(fit(frame, y)), again(moments(frame, y)).solve()):
        with pytest.raises(ValueError, match="that order"):
            result.predict(frame[["b", "a"]])
    decayed = cases.make("halflife")
    for field in ("stderr", "pvalues", "df_resid", "adj_r2"):
        assert_array_equal(getattr(again(decayed), field), getattr(decayed, field))


@pytest.mark.parametrize("name", ["single", "moments", "polars_columns"])
def test_a_newer_format_asks_for_an_upgrade(name):
    restore, (number, *arguments) = cases.make(name).__reduce__()
    with pytest.raises(ValueError, match=f"format {number + 1} .* upgrade jaxlsq"):
        restore(number + 1, *arguments)


def test_an_unknown_field_is_never_ignored():
    restore, (number, name, data) = fit(X, y).__reduce__()
    data["fields"]["solution"]["effects"] = np.zeros(3)
    with pytest.raises(ValueError, match="'effects'; upgrade jaxlsq"):
        restore(number, name, data)


def test_a_float64_fit_keeps_its_digits_where_x64_is_off():
    times = 1.7e9 + np.arange(5.0)[:, None]
    with jax.enable_x64(True):
        stored = pickle.dumps(fit(jnp.asarray(times), [1, 3, 2, 5, 4]))
        assert isinstance(pickle.loads(stored).params, jax.Array)
    with jax.enable_x64(False):
        assert_allclose(pickle.loads(stored).predict(times), 1.4 + 0.8 * np.arange(5))


@pytest.mark.parametrize("name", ["jax", "moments_jax"])
def test_placeholders_pickle_and_tracers_copy(name):
    result = cases.make(name)
    for odd in (jax.eval_shape(lambda: result), jax.tree.map(np.shape, result), jax.tree.map(lambda _: None, result)):
        assert jax.tree.flatten(again(odd)) == jax.tree.flatten(odd)
    for duplicate in (copy.copy, copy.deepcopy):
        jax.tree.map(assert_array_equal, jax.jit(duplicate)(result), result)


def test_a_copy_keeps_every_column():
    result = cases.make("pandas_factors")
    assert all(duplicate(result).augment().equals(result.augment()) for duplicate in (copy.copy, copy.deepcopy))


@pytest.fixture
def uncopied(monkeypatch):
    """Treat a small frame as a large one, which a result shares with the caller and guards by checksums."""
    monkeypatch.setattr(edits, "COPIED_CELLS", 0)


def private_table(library):
    """The first rows of a table in which all that the model does not need says "secret"."""
    rows = 20_000
    table = {name: [*TABLE[name], *[TABLE[name][0]] * rows] for name in ("a", "y", "w", "plant")}
    table["firm"] = [f"a rather long name, {firm}" for firm in TABLE["firm"]] + ["a secret firm, not fitted"] * rows
    table["secret column"] = ["secret value"] * len(table["a"])
    frame = pd.DataFrame(table)
    frame.attrs["note"] = "secret note"
    if library == "pandas":
        frame.columns = pd.CategoricalIndex(frame.columns)
        frame.index = pd.MultiIndex.from_arrays([frame["firm"], frame.index], names=["label", "row"])
    elif library == "pandas on arrow":
        frame = frame.convert_dtypes(dtype_backend="pyarrow")
    elif library.startswith("arrow"):
        frame = pa.Table.from_pandas(frame)
        frame = frame.set_column(4, "firm", frame["firm"].cast(pa.string_view())) if "view" in library else frame
    else:
        frame = pl.DataFrame(table, schema_overrides={"firm": pl.Categorical} if "categories" in library else None)
    return frame[: cases.N]


@pytest.mark.parametrize("library", ["pandas", "pandas on arrow", "polars", "polars categories", "arrow", "arrow view"])
def test_a_regression_stores_only_what_its_model_names(library, uncopied):
    table = private_table(library)
    result = regress(table, "y ~ log(a)", by="firm", weights="w", cov=Cluster("plant"))
    stored = pickle.dumps(result)
    assert b"secret" not in stored and len(stored) < 12_000
    before, after = result.augment(), pickle.loads(stored).augment()
    if "pandas" in library:
        assert after.index.equals(table.index)
        before, after = (pa.Table.from_pandas(frame, preserve_index=False) for frame in (before, after))
    assert_equal(pa.table(after).to_pydict(), pa.table(before).drop_columns("secret column").to_pydict())


def test_columns_need_not_be_named_by_text():
    table = pd.DataFrame(np.c_[y, X, CODES], index=CODES)
    result = regress(table, y=0, x=[2], by=3)
    pd.testing.assert_frame_equal(again(result).augment(), result.augment().drop(columns=1))
    pd.testing.assert_frame_equal(again(result).tidy(), result.tidy())


@pytest.mark.slow
def test_exported_functions_serialise_with_every_public_pytree():
    def everything(X, y, codes, cluster, hac, part):
        robust = fit_groups(X, y, codes, num_groups=2, cov=cluster)
        tests = robust.contrast([0, 1, 0]), robust.f_test(), robust.influence(X, y, codes)
        return robust, tests, part + part, hac, Cluster("firm")

    named = moments(pd.DataFrame(X, columns=["a", "b"]), Y)
    arguments = jax.device_put((X, Y, CODES, Cluster(cases.CLUSTERS), HAC(2, np.True_), named))
    exported = jax.export.export(jax.jit(everything))(*arguments)
    found = jax.export.deserialize(exported.serialize()).call(*arguments)
    assert jax.tree.structure(found) == exported.out_tree
    robust = fit_groups(X, Y, CODES, cov=Cluster(cases.CLUSTERS))
    assert_allclose(found[0][1].stderr, robust.stderr[1], 1e-3)
    assert_allclose(found[1][1].statistic, robust.f_test().statistic, 1e-3)
    assert_allclose(found[2].solve().params, np.linalg.lstsq(np.c_[np.ones(cases.N), X], Y)[0].T, 1e-4)


def run(code, folder):
    """In a fresh process, which finds its modules in `folder` first."""
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_sharded_results_pickle_and_arrays_need_no_table_library():
    code = """if True:
        import copy, pickle, sys
        import jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        whole = pickle.load(open("tests/stored/format1/stack.pickle", "rb"))
        mesh = jax.make_mesh((2,), ("fits",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
        sharded = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("fits")))
        assert copy.deepcopy(sharded).params.sharding == sharded.params.sharding
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(sharded[::-1])).params, sharded.params[::-1])
        assert not {"narwhals", "pandas", "formulaic"} & set(sys.modules)
    """
    run(code, Path(__file__).parents[2])


@pytest.mark.slow
def test_old_pickles_need_none_of_the_old_modules(tmp_path):
    """They are loaded by a copy of the package in which every folder that they name has moved."""
    shutil.copytree(Path(jaxlsq.__file__).parent, tmp_path / "jaxlsq", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(Path(__file__).parent, tmp_path / "tests" / "stored")
    (tmp_path / "tests" / "__init__.py").touch()
    moved = {name.split(".")[1] for name in OLD_NAMES} & {path.name for path in (tmp_path / "jaxlsq").iterdir()}
    for folder in moved:
        (tmp_path / "jaxlsq" / folder).rename(tmp_path / "jaxlsq" / f"{folder}_moved")
        for source in (tmp_path / "jaxlsq").rglob("*.py"):
            opening = "from " if source.name == "migrations.py" else ""
            text = source.read_text("utf-8").replace(f"{opening}jaxlsq.{folder}", f"{opening}jaxlsq.{folder}_moved")
            source.write_text(text, "utf-8")
    code = """if True:
        import pathlib, pickle
        first = pickle.load(open("tests/stored/format1/arrow_factors.pickle", "rb"))  # this imports jaxlsq
        import jaxlsq
        assert pathlib.Path(jaxlsq.__file__).resolve().parents[1] == pathlib.Path.cwd().resolve()
        from tests.stored import cases, test_old_pickles as old
        old.assert_as_recorded("arrow_factors", first)
        for name in ("hc3", "rolling", "jax", "moments", "pandas_windows", "pandas_transforms", "polars_dated_keys"):
            old.assert_as_recorded(name, old.load(name))
        old.test_every_protocol_loads(0)
        old.test_old_options_and_test_results_load()
    """
    run(code, tmp_path)


def test_an_edit_before_storing_does_not_pass_for_the_fitted_data(uncopied):
    values = np.c_[y, X]
    result = regress(pd.DataFrame(values, columns=["y", "a", "b"], copy=False), y="y", x=["a", "b"])
    residuals, early = result.augment()["residual"], again(result)
    values[0, 0] += 100
    assert_array_equal(early.augment()["residual"], residuals)
    with pytest.raises(ValueError, match="'y'"):
        again(result).augment()
