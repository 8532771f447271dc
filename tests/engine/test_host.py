"""The host edge: NumPy data in any layout, through blocks, on threads."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxlsq import HAC, Cluster, Status, fit, fit_groups, moments
from jaxlsq._engine.sealed import default_plan
from tests.oracle import digits, exact_fit
from tests.problems import assert_same_fits, compilations, healthy, plain_params

BLOCK = 4096  # elements, for the tests that need many blocks


def read_only(array, folder):
    array = array.copy()
    array.flags.writeable = False
    return array


def memory_mapped(array, folder):
    np.save(path := folder / f"{len(list(folder.iterdir()))}.npy", array)
    return np.load(path, mmap_mode="r")


def unaligned(array, folder):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


STORAGE = {
    "Fortran order": lambda array, _: np.asfortranarray(array),
    "gaps": lambda array, _: np.stack([array, -array], -1)[..., 0],
    "negative strides": lambda array, _: np.flip(np.flip(array).copy()),
    "big-endian": lambda array, _: array.astype(array.dtype.newbyteorder(">")),
    "lists": lambda array, _: array.tolist(),
    "nothing masked": lambda array, _: np.ma.array(array),
    "read-only": read_only,
    "memory map": memory_mapped,
    "unaligned": unaligned,
}


@pytest.fixture
def stack(rng):
    """X (20, 12, 24, 3), y and weights. Some members need repair, which gathers rows in its own way."""
    X, y = healthy(rng, 20, 12, 24, 3)
    X[::3, ::5, :, 2] = X[::3, ::5, :, 0] + 1e-6 * X[::3, ::5, :, 2]
    return X, y, rng.random(y.shape)


@pytest.mark.parametrize("storage", STORAGE)
def test_storage_changes_no_bit_of_a_stack(storage, stack, tmp_path):
    X, y, weights = (STORAGE[storage](array, tmp_path) for array in stack)
    assert_same_fits(fit(X, y, weights=weights), fit(*stack[:2], weights=stack[2]), rtol=0)
    for given, original in zip((X, y, weights), stack):
        np.testing.assert_array_equal(given, original)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("storage", STORAGE)
def test_storage_does_not_change_groups(storage, shuffled, stack, tmp_path, rng):
    X, y, weights = (array.reshape(240, *array.shape[2:]) for array in stack)
    order = rng.permutation(240 * 24) if shuffled else np.arange(240 * 24)
    rows = X.reshape(-1, 3)[order], y.ravel()[order], order // 24, weights.ravel()[order]
    stored = [STORAGE[storage](array.copy(), tmp_path) for array in rows]
    assert_same_fits(fit_groups(*stored[:3], weights=stored[3]), fit(X, y, weights=weights))
    for given, original in zip(stored, rows):
        np.testing.assert_array_equal(given, original)


def test_results_do_not_share_the_reused_buffers(rng):
    X, y = healthy(rng, 24, 3)
    first = fit(X, y)
    fit(X * np.nan, y * np.nan)
    np.testing.assert_allclose(first.params, plain_params(X, y))
    # The NaN is still in the buffers, past the rows of a shorter fit.
    np.testing.assert_allclose(fit(X[:20], y[:20]).params, plain_params(X[:20], y[:20]))


def test_calls_from_several_threads(rng):
    problems = [healthy(rng, fits, 24, 3) for fits in [240, 20_000] * 4]
    expected = [fit(*problem) for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        for result, alone in zip(pool.map(lambda problem: fit(*problem), problems * 2), expected * 2):
            assert_same_fits(result, alone, rtol=0)


def test_nearby_sizes_compile_nothing(rng):
    X, y = healthy(rng, 120, 60, 7)
    codes = rng.permutation(7200)

    def calls(fits, n):
        fit(X[:fits, :n], y[:fits, :n])
        fit_groups(X.reshape(-1, 7)[: fits * n], y.ravel()[: fits * n], codes[: fits * n] % fits)

    with compilations() as first:
        calls(120, 56)
    with compilations() as later:
        calls(117, 56)
        calls(120, 53)
        calls(111, 51)
    assert first
    assert not later


@pytest.mark.parametrize("filtered", [False, True])
def test_fits_longer_than_a_block_are_solved_and_repaired(filtered, engine, rng):
    engine.use(block=BLOCK)
    X, y = healthy(rng, 3, 100, 3)
    X[1, :, 2] = X[1, :, 0] + 1e-8 * X[1, :, 2]
    X[2, :, 2] = X[2, :, 0]
    weights = rng.random(100) * (np.arange(100) % 50 > 0) if filtered else None
    repeats = 50
    long_weights = np.tile(weights, repeats) if filtered else None
    result = fit(np.tile(X, (1, repeats, 1)), np.tile(y, repeats), weights=long_weights)
    assert max(engine.host_blocks) < 100 * repeats / 4
    assert result.status.tolist() == [Status.OK, Status.OK, Status.RANK_DEFICIENT]
    for member, p in enumerate([3, 3, 2]):
        exact = exact_fit(X[member, :, :p], y[member], weights)
        assert digits(result.params[member, : p + 1], exact) >= 11
        np.testing.assert_allclose(result.sse[member], repeats * exact.sse, rtol=1e-10)


def test_a_shuffled_group_longer_than_a_block_beside_short_ones(engine, rng):
    engine.use(block=BLOCK)
    codes = rng.permutation(np.repeat(np.arange(5), [10, 0, 5000, 20, 30]))
    X, y = healthy(rng, len(codes), 3)
    result = fit_groups(X, y, codes)
    assert max(engine.host_blocks) < 5000 / 4
    assert result.status[1] == Status.TOO_FEW_ROWS
    for group in (0, 2, 3, 4):
        np.testing.assert_allclose(result.params[group], plain_params(X[codes == group], y[codes == group]))


def test_the_input_is_never_copied_whole():
    fits = default_plan().host_block // 50  # thirty blocks
    X, y = np.broadcast_to(np.eye(250, 5), (fits, 250, 5)), np.broadcast_to(np.arange(250), (fits, 250))
    fit(X[: fits // 20], y[: fits // 20])
    tracemalloc.start()
    try:
        assert fit(X, y).ok.all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < y.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("options", ["plain", "gaps", "weights"])
def test_scattered_groups_read_by_stretches_are_the_sorted_groups(options, platform, engine, rng):
    X, y = healthy(rng, 9000, 3)
    codes = rng.choice([-1, 0, 1, 2, 3, 5, 6], 9000, p=[0.1, 0.5, 0.1, 0.1, 0.1, 0.098, 0.002])
    codes[:4000][codes[:4000] == 3] = -1  # a group that starts late
    X[codes == 1, 2] = X[codes == 1, 0] + 1e-6 * X[codes == 1, 2]  # needs repair
    middle = np.flatnonzero(codes == 2)[np.sum(codes == 2) // 2 + np.arange(-20, 20)]
    X[:, 1] += 1e6
    X[middle, 1] = np.nan if options == "gaps" else 0  # so the rows that are sampled give a poor centre
    weights = rng.random(9000) * (X[:, 1] != 0) if options == "weights" else None
    missing = "drop" if options == "gaps" else "propagate"

    def both(rows):
        arrays, own = (X[rows], y[rows], codes[rows]), None if weights is None else weights[rows]
        return [
            fit_groups(*arrays, weights=own, missing=missing, cov="HC3"),
            moments(*arrays[:2], groups=arrays[2], weights=own, missing=missing).solve(),
        ]

    expected = both(np.argsort(codes, kind="stable"))
    engine.use(platform, block=BLOCK)
    found = both(slice(None))
    assert np.sum(codes[:1024] >= 0) in engine.host_blocks
    assert_same_fits(found[0], expected[0], rtol=1e-9)
    np.testing.assert_allclose(found[0].stderr, expected[0].stderr, rtol=1e-6)
    np.testing.assert_array_equal(found[1].status, expected[1].status)
    good = expected[1].status == Status.OK
    np.testing.assert_allclose(found[1].params[good], expected[1].params[good], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["stack", "groups"])
@pytest.mark.parametrize("cov", ["cluster", "HAC"])
def test_errors_that_read_in_line_in_many_blocks(cov, shape, engine, rng):
    X, y = healthy(rng, 21, 40, 2)
    ids, weights = rng.integers(6, size=y.shape), rng.random(y.shape) * (rng.random(y.shape) > 0.1)
    codes = rng.choice([-1, 0, 1, 3, 4, 5, 6], y.size, p=[0.1, 0.5, 0.1, 0.1, 0.1, 0.05, 0.05])

    def errors():
        if shape == "stack":
            return fit(X, y, weights=weights, cov=Cluster(ids) if cov == "cluster" else HAC(2)).stderr
        kind = Cluster(ids.ravel()) if cov == "cluster" else HAC(2)
        return fit_groups(X.reshape(-1, 2), y.ravel(), codes, weights=weights.ravel(), cov=kind).stderr

    expected = errors()
    engine.use(block=BLOCK)
    np.testing.assert_allclose(errors(), expected, rtol=1e-9)
