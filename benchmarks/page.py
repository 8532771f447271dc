"""Time the workloads of docs/performance.md, and rewrite its tables and its chart. It takes about five minutes."""

import argparse
import re
from pathlib import Path

from benchmarks import chart, command, results, targets
from benchmarks.race import family
from benchmarks.results import amount, markdown, times, timing_text

DOCS = Path(__file__).parents[1] / "docs"
PANEL = "absorb 5000000 rows, 100000 firms, 20 years, clustered"
# The benchmark lines to show, in order, and their captions.
SPEED = {
    "stack 131072×32×3 float64, NumPy input": "131,072 fits of 32 × 3",
    "stack 20000×250×5 float64, NumPy input": "20,000 fits of 250 × 5",
    "stack 20000×250×5 float64, jit": "20,000 fits of 250 × 5, under `jit`",
    "gradient 20000×250×5 float64, grad": "20,000 fits of 250 × 5, their gradient",
    "shape 1024×1000×32 float64, NumPy input": "1,024 fits of 1,000 × 32",
    "shape 1024×1000×32 float32, jit": "1,024 fits of 1,000 × 32, float32 under `jit`",
    "shape 32×4000×256 float64, NumPy input": "32 fits of 4,000 × 256",
    "shape 1×4000000×8 float64, NumPy input": "One fit of 4M × 8",
    "small 100×3 float64, NumPy input": "One fit of 100 × 3",
    "targets 200×6, 100000 with SSE float64, NumPy input": "100,000 responses on 200 × 6",
    "targets 200×6, 100000 with SSE, 5% missing float64, NumPy input": "100,000 responses with 5% missing",
    "groups 4000000 rows in 10000, p=5, sorted float64, NumPy input": "10,000 groups in 4M × 5",
    "tidy 4000000 rows in 10000, p=5, shuffled float64, Polars": "10,000 shuffled groups, from a frame to `tidy()`",
    "rolling 500×2520×3 float64, NumPy input, window 252": "Rolling windows on 500 series of 2,520 × 3",
    "rolling 500×2520×3 float64, Polars frame, in time": "Rolling windows in days, from a frame",
    f"{PANEL} float64, pandas": "5M × 3 with firm and year effects, clustered",
    "absorb 2500×3000, 50 industries per date float64, Polars frame": "2,500 fits of 3,000 × 3 with industry effects",
    "scan 100000×2000 int8, 10 controls, NumPy input": "A scan of 100,000 int8 variants × 2,000 rows",
}
FIRST_CALLS = [name for name in SPEED if name.startswith(("stack 2", "gradient", "small", "tidy", "absorb 5", "scan"))]
USUAL = {
    "tidy 4000000 rows in 10000, p=5, shuffled float64, Polars": ["polars-ds", "statsmodels"],
    "scan 100000×2000 int8, 10 controls, NumPy input": ["NumPy projection"],
}
MEMORY = {
    "memory 20000×250×5 float64, NumPy input": "20,000 fits of 250 × 5",
    "memory 20000×250×5 float64, grad": "Their gradient",
    f"memory of {PANEL}, pandas": "5M × 3 with firm and year effects",
    "memory of scan 100000×2000 int8, NumPy input": "The scan",
}


def blocks(machine, found):
    """The text between each pair of markers, from results by name."""

    def speed(name):
        result = found[name]
        peer = result.peers[result.fastest]
        return {
            "work": SPEED[name],
            "jaxlsq": timing_text(result.ours),
            "fastest peer": f"{family(result.fastest)} {timing_text(peer)}",
            "ratio": times(peer.seconds / result.value),
        }

    def beside(name, peer):
        timing = found[name].peers[peer]
        return f"{times(timing.seconds / found[name].value)} as fast as {peer}" + "\\*" * (timing.share < 1)

    def memory(name):
        reference = f"{found[name].reference} {amount(found[name].reference_value, 'B')}"
        return {"work": MEMORY[name], "peak beyond the input": amount(found[name].value, "B"), "beside": reference}

    usual = (
        f"- {SPEED[name]}: {', and '.join(beside(name, peer) for peer in peers)}." for name, peers in USUAL.items()
    )
    others = "\n".join(["Beside the usual ways, where a hand-written one is faster:", "", *usual])
    first = [{"work": SPEED[name], "first call": f"{found[name].ours.first_call:.1f} s"} for name in FIRST_CALLS]
    return {
        "speed": f"{markdown(list(map(speed, SPEED)))}\n\n{others}\n\nMeasured on: {machine}.",
        "first calls": markdown(first),
        "memory": markdown(list(map(memory, MEMORY))),
    }


def rewritten(text, parts):
    for name, part in parts.items():
        text, count = re.subn(f"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", lambda _, p=part: f"{p}\n", text)
        if count != 1:
            raise ValueError(f"the page needs one pair of markers for {name!r}")
    return text


def cases():
    named = (case.only(SPEED | MEMORY) for case in targets.cases())
    return [case for case in named if case.lines]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("--json", metavar="FILE", help="also write every timing to this file")
    parser.add_argument("--load", metavar="FILE", help="take the timings of an earlier --json, and time nothing")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the page")
    options = parser.parse_args()
    if options.load:
        machine, found = results.load(options.load)
    else:
        found = command.run(
            cases(), command.parser("", "").parse_args(["--json", options.json] if options.json else [])
        )
        machine = results.machine()
    found, page = {result.name: result for result in found}, options.docs / "performance.md"
    page.write_text(rewritten(page.read_text("utf-8"), blocks(machine, found)), "utf-8")
    figure = chart.draw(machine, [(caption.replace("`", ""), found[name]) for name, caption in SPEED.items()])
    figure.savefig(options.docs / "images" / "speed.png", dpi=130)


if __name__ == "__main__":
    main()
