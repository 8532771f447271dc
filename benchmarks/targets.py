"""Every speed and memory target of the project."""

from functools import partial

from benchmarks import gauges, scripts, stream
from benchmarks.case import Gauge, Line, Race
from benchmarks.workloads import groups, nuisance, ridge, stacks, windows

DTYPES = ("float64", "float32")
# (fits, rows, p), with the speed-ups needed in float64 under jit and from NumPy.
NARROW_STACKS = {(131_072, 32, 3): (4, 5), (20_000, 250, 5): (4, 5)}
OTHER_STACKS = {
    (200_000, 8, 1): (4, 5),
    (10_000, 200, 8): (2, 3),
    (2_000, 500, 12): (2, 3),
    (2_048, 500, 16): (2, 3),
    (1_024, 1_000, 32): (1.5, 3),
    (512, 1_000, 64): (1, 1.5),
    (128, 2_000, 128): (1, 1.5),
    (32, 4_000, 256): (1, 1.5),
    (1, 4_000_000, 8): (2, 3),
}
# In float32 the speed-up needed from NumPy, up to so many columns.
FLOAT32_GOAL, FLOAT32_COLUMNS = 1.5, 32
# Weights or missing rows may take this many times as long.
FILTERED = 1.5
# On a GPU a stack has to be this many times faster than the fastest peer.
GPU_GOAL = 2
# A quick run does this much less work, which is enough to show that everything runs.
QUICK_DIVISOR = 100


def cases(quick=False, gpu=False):
    def size(count):
        return max(count // QUICK_DIVISOR, min(count, 4)) if quick else count

    for suite in (_stacks, _groups, _repair, _gradients, _ridge, _tables, _rolling, _nuisance, _shapes, _gauges):
        yield from suite(size, gpu)


def label(*shape):
    return "×".join(map(str, shape))


def _stack_shape(size, fits, rows, p):
    return size(fits), size(rows) if fits == 1 else rows, p


def _stack_lines(goals, p, dtype, gpu):
    jit, eager = goals if dtype == "float64" else (None, FLOAT32_GOAL if p <= FLOAT32_COLUMNS else None)
    return [Line("jit", GPU_GOAL if gpu else jit), Line("NumPy input", eager)]


def _stacks(size, gpu):
    for shape, goals in NARROW_STACKS.items():
        shape = _stack_shape(size, *shape)
        for dtype in DTYPES:
            lines = _stack_lines(goals, shape[-1], dtype, gpu)
            if dtype == "float64":
                lines += [Line("jit, whole Fit"), Line("jit(vmap)", 1 / 1.3, ("jit",))]
                lines += [Line(f"NumPy input, {how}", 1 / FILTERED, ("NumPy input",)) for how in ("weights", "drop")]
            yield Race(f"stack {label(*shape)} {dtype}", lines, partial(stacks.fits, *shape, dtype, gpu=gpu), dtype)


def _groups(size, gpu):
    # The speed-ups needed over Polars sums, from NumPy or a frame and under jit, for sorted and for shuffled rows.
    for count, p, goals in [(10_000, 5, [(3, 1.5), (1.5, 1)]), (200_000, 2, [(None, None)] * 2)]:
        for order, (eager, jit) in zip(("sorted", "shuffled"), goals):
            routes = {"NumPy input": eager, "Polars frame": eager, "jit": jit}
            lines = [Line(route, goal, ("Polars sums",)) for route, goal in routes.items()]
            shape = size(4_000_000), size(count), p
            workload = partial(groups.fits, *shape, "float64", shuffled=order == "shuffled")
            yield Race(f"groups {shape[0]} rows in {shape[1]}, p={p}, {order} float64", lines, workload)


def _repair(size, gpu):
    lines = [
        line
        for route in ("jit", "NumPy input")
        for line in (
            Line(f"{route}, 1% hard", 1 / 2, (f"{route}, clean",)),
            Line(f"{route}, all hard", 1, ("jnp.linalg.lstsq",)),
        )
    ]
    for shape in NARROW_STACKS:
        shape = _stack_shape(size, *shape)
        yield Race(f"repair {label(*shape)} float64", lines, partial(stacks.repairs, *shape, "float64"))


def _gradients(size, gpu):
    for shape in NARROW_STACKS:
        shape = _stack_shape(size, *shape)
        for dtype in DTYPES:
            workload = partial(stacks.gradients, *shape, dtype)
            yield Race(f"gradient {label(*shape)} {dtype}", [Line("grad", 3)], workload, dtype)


def _ridge(size, gpu):
    shape = size(256), 25, 512
    lines = [
        Line("grad", 1, ("JAX by hand",), " against dual"),
        Line("grad", 10, ("primal by hand",), " against primal"),
    ]
    for dtype in DTYPES:
        workload = partial(ridge.head, *shape, dtype, targets=5)
        yield Race(f"ridge head {label(*shape)}, k=5 {dtype}", lines, workload, dtype)
    shape = size(2_000), 100, 8
    workload = partial(ridge.cross_validation, *shape, "float64", penalties=20)
    lines = [Line(route, 10, ("RidgeCV loop",)) for route in ("jit", "NumPy input")]
    yield Race(f"ridge_cv {label(*shape)}, 20 penalties float64", lines, workload)


def _tables(size, gpu):
    rows, count = size(4_000_000), size(10_000)
    lines = [
        Line("Polars", 6, ("polars-ds",)),
        Line("pandas", 20, ("statsmodels",)),
        Line("Polars, HC3", 1 / 3, ("Polars",)),
        Line("Polars, string keys", 1 / 2, ("Polars",)),
    ]
    for order in ("sorted", "shuffled"):
        workload = partial(groups.reports, rows, count, 5, "float64", shuffled=order == "shuffled")
        yield Race(f"tidy {rows} rows in {count}, p=5, {order} float64", lines, workload)


def _rolling(size, gpu):
    shape, others = (size(500), 2_520, 3), (21, 1_260)
    lines, plugins = [], ("polars-ds", "polars-ols")
    for route in ("jit", "NumPy input"):
        lines.append(Line(route, 4 if route == "jit" else 5, plugins, ", window 252"))
        lines += [Line(f"{route}, window {window}", 1 / 1.5, (route,)) for window in others]
    lines.append(Line("Polars frame", 5, plugins, ", window 252"))
    lines.append(Line("Polars frame, in time", 1 / 1.5, ("Polars frame, by date",)))
    workload = partial(windows.fits, *shape, "float64", window=252, other_windows=others)
    yield Race(f"rolling {label(*shape)} float64", lines, workload)


def _nuisance(size, gpu):
    rows, firms = size(5_000_000), size(100_000)
    title, lines = (
        f"absorb {rows} rows, {firms} firms, 20 years, clustered",
        [Line("pandas", 3), Line("NumPy input", 3)],
    )
    yield Race(f"{title} float64", [*lines, Line("jit")], partial(nuisance.panel, rows, firms))
    yield Gauge(f"memory of {title}", [Line("pandas", 0.5)], partial(gauges.panel_memory, rows, firms))
    shape, lines = (size(2_500), 3_000), [Line("Polars frame", 3), Line("NumPy input", 3), Line("jit")]
    yield Race(f"absorb {label(*shape)}, 50 industries per date float64", lines, partial(nuisance.industries, *shape))
    shape = size(100_000), 2_000
    for dtype in ("int8", "float64"):
        title = f"scan {label(*shape)} {dtype}, 10 controls"
        lines = [Line("NumPy input", 2, ("NumPy projection",), " against projection"), Line("NumPy input"), Line("jit")]
        yield Race(title, lines, partial(nuisance.scan, *shape, dtype))
    yield Gauge(f"memory of scan {label(*shape)} int8", [Line("NumPy input", 1)], partial(gauges.scan_memory, *shape))


def _shapes(size, gpu):
    for shape, goals in OTHER_STACKS.items():
        shape = _stack_shape(size, *shape)
        for dtype in DTYPES if shape[-1] <= FLOAT32_COLUMNS else ["float64"]:
            workload = partial(stacks.fits, *shape, dtype, gpu=gpu)
            yield Race(f"shape {label(*shape)} {dtype}", _stack_lines(goals, shape[-1], dtype, gpu), workload, dtype)
    targets = size(100_000)
    for dtype in DTYPES:
        workload = partial(stacks.fits, 1, 200, 6, dtype, targets=targets, sse=True, gpu=gpu)
        lines = [Line("jit"), Line("NumPy input", 1.3 if dtype == "float64" else None)]
        yield Race(f"targets 200×6, {targets} with SSE {dtype}", lines, workload, dtype)
    lines = [Line(route, 20, ("per-target NumPy",)) for route in ("jit", "NumPy input")]
    workload = partial(stacks.fits, 1, 200, 6, "float64", targets=targets, sse=True, missing=0.05)
    yield Race(f"targets 200×6, {targets} with SSE, 5% missing float64", lines, workload)
    gaps = {"targets": size(20_000), "missing": 0.05}
    title = f"targets 300×20, {gaps['targets']}, 5% missing float64"
    yield Race(title, [Line("jit"), Line("NumPy input", 2)], partial(stacks.fits, 1, 300, 20, "float64", **gaps))
    yield Race(title, [Line("grad", 1)], partial(stacks.gradients, 1, 300, 20, "float64", **gaps))
    yield Race("small 100×3 float64", [Line("NumPy input", 0.5, ("statsmodels",))], partial(stacks.single, 100, 3))


def _gauges(size, gpu):
    for shape in NARROW_STACKS:
        for dtype in DTYPES:
            sized = *_stack_shape(size, *shape), dtype
            title = f"memory {label(*sized[:-1])} {dtype}"
            yield Gauge(title, [Line("jit", 2), Line("NumPy input", 2)], partial(gauges.fit_memory, sized))
            yield Gauge(title, [Line("grad", 1)], partial(gauges.gradient_memory, sized))
    shape = size(5_000), 700, 3
    lines = [Line(f"fewer {what}", 2) for what in ("rows", "fits", "groups")]
    yield Gauge(f"calls that compile near {label(*shape)}", lines, partial(gauges.recompilations, *shape))
    calls = size(1_000)
    yield Gauge(f"{calls} calls of other sizes", [Line("memory", 0.8)], partial(gauges.lasting_memory, calls))
    yield Gauge("script of six small models", [Line("time", 0.5)], scripts.six_models)
    yield Gauge(
        f"script of windows on {size(1_100_000)} rows",
        [Line("time"), Line("peak memory")],
        partial(scripts.rolling, size(1_100_000)),
    )
    rows, count = size(100_000_000), size(100_000)
    lines = [Line("peak memory", 1), Line("time", 0.8)]
    yield Gauge(f"stream {rows} rows in {count}", lines, partial(stream.measure, rows, count))
