"""Rewrites the marked blocks of docs/performance.md, and its plots, from benchmarks/results."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.report import page


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    add = parser.add_argument
    add("--merge", nargs="+", type=Path, default=[], metavar="FILE", help="first add results made elsewhere")
    add("--results", type=Path, default=results.FOLDER, metavar="FOLDER")
    add("--page", type=Path, default=page.PAGE, metavar="FILE", help="the plots go in a folder beside it")
    options = parser.parse_args(arguments)
    try:
        incoming = [results.read(path) for path in options.merge]
    except (OSError, ValueError) as error:
        parser.error(f"--merge: {error}")
    for device, rows in incoming:
        results.add(options.results, device, rows)
    page.write(results.read_folder(options.results), options.page)


if __name__ == "__main__":
    main()
