"""Measures this library beside plain Celery and its peers, on real Redis servers and workers."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import chart, machine
from benchmarks.bench import Bench
from benchmarks.contenders import FLOOR, OURS, PLAIN, SETUPS
from benchmarks.measures import MEASURES
from benchmarks.rig import BenchmarkError
from celery_singleton_lock.config.settings import DEFAULT_TTL
from harness.binaries import ROOT

CHART = ROOT / "docs" / "benchmark.svg"
_SHORT_NAMES = {"plain": PLAIN, "ours": OURS, "floor": FLOOR}


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="measures:\n" + "\n".join(f"  {n:<15}{m.__doc__}" for n, m in MEASURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("measures", nargs="*", metavar="MEASURE", help="default: all")
    add("--only", metavar="A,B", help=f"contenders: {', '.join([*_SHORT_NAMES, *SETUPS])}")
    add("--rounds", type=int, help="default: 1 to 5, by measure")
    add("--scale", type=float, default=1, help="multiplies the numbers of jobs and locks")
    add("--concurrency", type=int, default=2, help="processes in each worker's pool (default: 2)")
    add("--lease", type=float, default=DEFAULT_TTL, help="singleton_lock_ttl, in seconds")
    add("--chart", nargs="?", type=Path, const=CHART, help="draw it (default: docs/benchmark.svg)")
    options = parser.parse_args(arguments)

    names = options.only.split(",") if options.only else SETUPS
    options.only = list(dict.fromkeys(_SHORT_NAMES.get(name, name) for name in names))
    options.measures = options.measures or list(MEASURES)
    if unknown := {*options.measures} - {*MEASURES} | {*options.only} - {*SETUPS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}. See --help")
    if min(options.scale, options.lease, 1 if options.rounds is None else options.rounds) <= 0:
        parser.error("--rounds, --scale and --lease must be above zero")
    if options.concurrency < 2:
        parser.error("--concurrency must be 2 or more, or no lock would be contended")
    if options.chart and not ({*chart.PANELS} <= {*options.measures} and OURS in options.only):
        parser.error(f"--chart needs {OURS} and the measures {', '.join(chart.PANELS)}")
    options.libraries = [name for name in options.only if name != FLOOR]
    needed = [*options.libraries, *(["matplotlib"] if options.chart else [])]
    if missing := [name for name in needed if not machine.version(name)]:
        parser.error(f"not installed: {', '.join(missing)}. `make bench` installs them")
    return options


def main(arguments: list[str]) -> int:
    options = _options(arguments)
    print(machine.describe(options.libraries))
    print(
        f"Each contender has its own Redis, one caller, and one prefork worker of "
        f"{options.concurrency} processes. Leases last {options.lease:g} s.\n"
        "Figures are medians (lowest to highest round). Ratios are to a table's first row.",
        flush=True,
    )
    started, tables, failures = time.monotonic(), {}, 0
    bench = Bench(options.only, options.rounds, options.scale, options.concurrency, options.lease)
    for name in options.measures:
        try:
            for table in MEASURES[name](bench):
                if table.rows:
                    tables[name] = table
                    print(f"\n[{name}] {table}", flush=True)
        except BenchmarkError as error:
            failures += 1
            print(f"\n[{name}] failed. {error}", file=sys.stderr, flush=True)
            bench.close()  # Its rigs may still have jobs, so the next measure starts new ones.
    bench.close()
    if options.chart and {*chart.PANELS} <= {*tables}:
        chart.draw(tables, options.chart)
        print(f"\nDrew {options.chart}")
    print(f"\nTook {time.monotonic() - started:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
