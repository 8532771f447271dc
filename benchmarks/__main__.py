"""Time jaxlsq against its peers and its targets, and print one Markdown table.

    python -m benchmarks                        every line
    python -m benchmarks stack groups           two suites: the first word of a line's name is its suite
    python -m benchmarks "131072 float32 jit"   the lines whose name holds all of these words

See also benchmarks.sweep, benchmarks.accuracy and benchmarks.page.
"""

from benchmarks import command, targets


def main():
    parser = command.parser("python -m benchmarks", __doc__)
    parser.add_argument("filters", nargs="*", default=[""], help="words from the names of the lines to run")
    options = parser.parse_args()
    cases = [case.matching(options.filters) for case in targets.cases(options.quick, options.device == "gpu")]
    if not (cases := [case for case in cases if case.lines]):
        parser.error(f"no line matches {options.filters}; --list names them")
    command.run(cases, options)


if __name__ == "__main__":
    main()
