"""What the table and the sweep have in common as commands."""

import argparse
import sys
import time

import jax

from benchmarks import results
from benchmarks.race import ROUNDS


def parser(name, description):
    parser = argparse.ArgumentParser(name, description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes and one round, to check that it runs")
    parser.add_argument("--list", action="store_true", help="name the lines without running them")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument(
        "--device", choices=["cpu", "gpu"], default="cpu",
        help="gpu: use JAX's default device, add PyTorch and CuPy, and time a copy and the transfer",
    )  # fmt: skip
    parser.add_argument("--json", metavar="FILE", help="also write every timing to this file")
    parser.add_argument("--baseline", metavar="FILE", help="show each figure over that of an earlier --json")
    return parser


def run(cases, options, order=None):
    """Print the table. A wrong answer fails the command; a missed target is only marked, as machines differ."""
    if options.list:
        print("\n".join(case.name(line) for case in cases for line in case.lines))
        return []
    if options.device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if not options.quick:
        jax.config.update("jax_enable_compilation_cache", False)  # first calls are timed
    baseline = results.load(options.baseline)[1] if options.baseline else ()
    found, start = [], time.perf_counter()
    try:
        for case in cases:
            print(f"{time.perf_counter() - start:4.0f} s  {case.title}", file=sys.stderr)
            try:
                found += case.run(
                    alone=options.alone, gpu=options.device == "gpu", rounds=1 if options.quick else ROUNDS
                )
            except ModuleNotFoundError as error:
                print(f"  skipped: {error.name} is not installed", file=sys.stderr)
    finally:  # an interrupted run still shows what it has
        found = sorted(found, key=order) if order else found
        if options.json:
            results.save(options.json, found)
        print(results.report(found, baseline))
    if wrong := [result.name for result in found if result.wrong]:
        sys.exit(f"jaxlsq's answer is wrong in: {'; '.join(wrong)}")
    return found
