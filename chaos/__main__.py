"""Runs workers under faults, with the library and without, and exits with 1 on a violation."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from chaos import batch, driver, environments, lanes, report, setups, workload
from chaos.plants import PLANTS
from chaos.scenario import LIBRARY, Scenario
from chaos.setups import SETUPS
from harness import VERSIONS, network_guard

_DEFAULTS = {"seconds": 60, "rate": 4, "ordinary_rate": 2, "calm": 1}
#: The released version is known to fail under these, so a run beside it leaves them out.
_TOO_HARD_FOR_THE_RELEASE = (
    *("stall_main", "soft_shutdown", "silence_broker", "memory_alarm"),
    *("fill_redis", "fill_broker", "restore_snapshot", "drop_broker_reply"),
)
#: The released version has no ``cancel_job`` and no ``lock_wait``.
_KINDS_OF_THE_RELEASE = tuple(k for k in workload.WEIGHTS if k not in ("cancelled", "impatient"))


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.list:
        return _list()
    if options.check:
        return _check(options.check)
    if options.table:
        files = sorted(file for each in options.table for file in each.rglob(report.FILE))
        print(*report.table(json.loads(file.read_text()) for file in files), sep="\n")
        return 0
    if options.plant and (options.setup or options.versions != ("current",)):
        parser.error("a plant chooses its own set-up, and is made in the working tree's version")

    directory = (options.out or Path(tempfile.mkdtemp(prefix=f"chaos-{options.seed}-"))).resolve()
    if (directory / LIBRARY).exists() or any(directory.glob(f"*/{LIBRARY}")):
        parser.error(f"{directory} has the files of an earlier run")
    directory.mkdir(parents=True, exist_ok=True)
    _install_what_is_needed(options)  # First, because pip would be refused its index too.
    network_guard.enforce()
    if len(options.plant or ()) > 1:
        status = _run_plants(directory, options)
    elif len(options.setup or ()) > 1:
        status = _run_setups(directory, options)
    else:
        scenario = _scenario(options)
        print(
            f"{scenario.setup}, seed {scenario.seed}, {scenario.seconds:g} s, in {directory}",
            flush=True,
        )
        driver.run(directory, scenario)
        status = _check(directory)
    if status or options.out:
        print(f"The histories and logs are kept in {directory}")
    else:
        shutil.rmtree(directory)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    all_faults = {name for setup in SETUPS.values() for name in lanes.faults_of(setup)}
    add("--setup", type=_names(SETUPS), help='names between commas, or "all" (redis)')
    add("--plant", type=_names(PLANTS), help='break the package: names, or "all"')
    add("--list", action="store_true", help="print the set-ups, their faults, and the plants")
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--seconds", type=_positive, help="how long calls and faults go on (60)")
    add("--rate", type=_positive, help="calls of singletons a second (4)")
    add("--ordinary-rate", type=_positive, help="calls of ordinary tasks a second (2)")
    add("--calm", type=_positive, help="multiplies the pauses between faults (1)")
    add("--faults", type=_names(all_faults), help="only these faults")
    add("--kinds", type=_names(workload.WEIGHTS), help="only these kinds of call")
    versions = {"dest": "versions", "action": "store_const", "default": ("current",)}
    add("--mix", const=VERSIONS, help="run the last release beside the working tree", **versions)
    add("--released", const=("released",), help="run the last release alone", **versions)
    add("--jobs", type=int, default=2, help="how many set-ups or plants run at once (2)")
    add("--out", type=Path, metavar="DIRECTORY", help="keep the files there, of a good run too")
    add("--check", type=Path, metavar="DIRECTORY", help="only check a run that was kept")
    add("--table", type=Path, nargs="+", metavar="DIRECTORY", help="only print kept runs' table")
    return parser


def _install_what_is_needed(options: argparse.Namespace) -> None:
    of_plants = [PLANTS[plant].setup for plant in options.plant or ()]
    for name in options.setup or of_plants or ["redis"]:
        environments.celery(SETUPS[name].celery)
        if version := SETUPS[name].rabbitmq:
            environments.rabbitmq(version)


def _scenario(options: argparse.Namespace) -> Scenario:
    (setup,) = options.setup or ["redis"]
    (plant,) = options.plant or [None]
    fields = _DEFAULTS | {"setup": setup, "faults": None, "kinds": None}
    if plant:
        fields = {name: getattr(PLANTS[plant], name) for name in fields}
    elif options.versions == VERSIONS:
        faults = lanes.faults_of(SETUPS[setup])
        fields["faults"] = tuple(name for name in faults if name not in _TOO_HARD_FOR_THE_RELEASE)
    if "released" in options.versions:
        fields["kinds"] = _KINDS_OF_THE_RELEASE
    given = {name: getattr(options, name) for name in fields if name != "setup"}
    fields |= {name: value for name, value in given.items() if value is not None}
    patience = 40 if plant else 150
    return Scenario(
        seed=options.seed, versions=options.versions, plant=plant, patience=patience, **fields
    )


def _check(directory: Path) -> int:
    summary = report.summarize(directory)
    (directory / report.FILE).write_text(json.dumps(summary, indent=1))
    print(*report.lines(summary), sep="\n")
    return 1 if summary["violations"] else 0


def _run_setups(directory: Path, options: argparse.Namespace) -> int:
    summaries, status = [], 0
    for name, summary in _run_each("--setup", options.setup, directory, options):
        if summary:
            summaries.append(summary)
        verdict = ", ".join(summary["violations"]) if summary else "the run broke"
        print(f"{name:<20}{verdict or 'no violation'}", flush=True)
        status |= bool(verdict)
    print("", *report.table(summaries), sep="\n")
    return status


def _run_plants(directory: Path, options: argparse.Namespace) -> int:
    """Fails unless each plant is caught by its own check."""
    missed = 0
    for name, summary in _run_each("--plant", options.plant, directory, options):
        check = PLANTS[name].check
        found = summary["violations"].get(check) if summary else None
        verdict = f"caught, {len(found)} times" if found else "MISSED" if summary else "BROKE"
        print(f"{name:<26}{check:<20}{verdict}", flush=True)
        missed += not found
    return 1 if missed else 0


def _run_each(option: str, names: tuple[str, ...], directory: Path, options: argparse.Namespace):
    print(f"seed {options.seed}, in {directory}", flush=True)
    arguments = [*sys.argv[1:], "--seed", str(options.seed)]
    return batch.run_each(option, names, arguments, directory, options.jobs)


def _list() -> int:
    for name, setup in SETUPS.items():
        print(f"{name:<20}{setup}, Celery {setup.celery}")
        print(f"{'':<20}faults: {', '.join(lanes.faults_of(setup))}")
    print("\nPairs that no set-up has:")
    print(*(f"  {first}, with {second}" for first, second in setups.missing_pairs()), sep="\n")
    print("\nPlants, and the check that has to catch each:")
    print(*(f"  {name:<26}{plant.check}" for name, plant in PLANTS.items()), sep="\n")
    return 0


def _names(known: Collection[str]) -> Callable[[str], tuple[str, ...]]:
    def read(text: str) -> tuple[str, ...]:
        names = tuple(known if text == "all" else dict.fromkeys(text.replace(",", " ").split()))
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(sorted(known))}")
        return names

    return read


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
