"""Runs workers under faults, checks their history, and exits with 1 on a violation."""

import argparse
import dataclasses
import random
import shutil
import sys
import tempfile
from pathlib import Path

from chaos import checker, driver, log, report
from chaos.brokers import BROKERS
from chaos.history import History
from chaos.scenario import SHORT_VISIBILITY, Scenario
from harness import network_guard


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--seconds", type=_positive, default=60, help="how long calls and faults go on (60)")
    add("--rate", type=_positive, default=12, help="calls a second (12)")
    add("--broker", choices=BROKERS, default="redis", help="or a type of RabbitMQ queue (redis)")
    add("--visibility", type=_positive, help="a Redis broker's timeout (3600; with --mix, 5)")
    add("--mix", action="store_true", help="run the released version beside the working tree")
    add("--keep", action="store_true", help="keep the history and logs of a good run too")
    add("--break-lock", action="store_true", help="give each worker locks of its own; must fail")
    add("--check", type=Path, metavar="DIRECTORY", help="only check a history that was kept")
    options = parser.parse_args()
    network_guard.enforce()
    if options.check:
        return _check(options.check)
    options.strict = not options.mix  # The released version promises less.
    options.visibility = options.visibility or (3600 if options.strict else SHORT_VISIBILITY)
    scenario = Scenario(*(getattr(options, field.name) for field in dataclasses.fields(Scenario)))

    directory = Path(tempfile.mkdtemp(prefix=f"chaos-{options.seed}-"))
    print(f"seed {options.seed}, {options.seconds:g} s, in {directory}", flush=True)
    driver.run(directory, scenario)
    status = _check(directory)
    if status or options.keep:
        print(f"The history and logs are kept in {directory}")
    else:
        shutil.rmtree(directory)
    return status


def _check(directory: Path) -> int:
    history = History(log.read(directory / "history.jsonl"))
    violations = checker.violations(history)
    print(*report.lines(history, violations), sep="\n")
    return 1 if violations else 0


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
