"""A run's summary, which is kept as JSON, and the ways to print it."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from chaos import bystanders, checker, log
from chaos.history import History
from chaos.scenario import CONTROL, LIBRARY
from chaos.setups import SETUPS

FILE = "summary.json"
EXAMPLES = 5
_HARMS = ("lost", "repeated", "delayed")

Summary = dict[str, Any]


def summarize(directory: Path) -> Summary:
    """Checks the histories that a run has left."""
    history, control = (History(log.read(directory / s / log.HISTORY)) for s in (LIBRARY, CONTROL))
    excused = checker.excused_calls(history)
    return {
        "scenario": history.began,
        "counts": _counts(history),
        "ordinary": {LIBRARY: _ordinary(history), CONTROL: _ordinary(control)},
        "lost by the broker": [
            f"call {call['call']} ({call['kind']}), message {excused[call['call']]}"
            for call in history.calls
            if call["call"] in excused and "id" in call and not checker.has_ended(history, call)
        ],
        "stand-ins lost in the control": sum(
            not ("error" in call or bystanders.of(control).has_ended(call))
            for call in control.events["ordinary_call"]
            if call["kind"] != bystanders.BYSTANDER
        ),
        "violations": checker.violations(history, control),
    }


def _counts(history: History) -> dict[str, Any]:
    events, runs = history.events, history.runs.values()
    results = (history.results.get(call.get("id"), {}) for call in history.calls)
    found = (cancel.get("found", {}) for cancel in events["cancel"])
    return {
        "calls": Counter(call["kind"] for call in history.calls),
        "calls by version": Counter(call["version"] for call in history.calls),
        "calls by tenants": Counter(call["tenant"] for call in history.calls if call["tenant"]),
        "outcomes": Counter(r.get("error") or r.get("state", "refused") for r in results),
        "runs": Counter(run.node for run in runs),
        "runs by version": Counter(run.version for run in runs),
        "runs cut short": sum(run.end is None for run in runs),
        "runs stopped": sum(run.restarted is not None for run in runs),
        "cancels": Counter("raised" if "error" in each else "made" for each in events["cancel"]),
        "found by cancels": Counter(was for each in found for was in each.values()),
        "workflows": len(events["workflow"]),
        "merges": Counter(map(_kind_of_merge, events["merged"])),
        "faults": Counter(fault["kind"] for fault in events["fault"]),
        "seconds of overload": round(sum(e["end"] - e["at"] for e in events["overload"]), 1),
        "seconds starved": sum(len(event["times"]) for event in events["starved"]),
        "leases lost": len(events["lost"]),
        "writes": sum(len(counter["writes"]) for counter in events["counter"]),
        "fenced-off writes": len(events["fenced"]),
        "dead letters": Counter(letter["reason"] for letter in events["dead_letter"]),
    }


def _kind_of_merge(merge: dict) -> str:
    if not merge["into"]:
        return "replaced"
    return "followed" if merge["id"] else "joined"


def _ordinary(history: History) -> dict[str, Any]:
    side = bystanders.of(history)
    figures: dict[str, Any] = {"calls": len(side.calls)}
    for harm in _HARMS:
        cases = getattr(side, harm)
        figures[harm] = Counter(case.cause["kind"] if case.cause else "no fault" for case in cases)
    figures["delayed, starved"] = len(side.starved)
    figures["median wait, ms"] = round(statistics.median(side.waits or [0]) * 1000)
    figures["left to time out"] = len(history.events["stranded"])
    figures["workers that crashed"] = len(history.events["crashed"])
    return figures


def lines(summary: Summary) -> Iterator[str]:
    for name, count in summary["counts"].items():
        yield f"{name:<22}{_with_parts(count)}"
    lost, stand_ins = summary["lost by the broker"], summary["stand-ins lost in the control"]
    yield f"{'lost by the broker':<22}{len(lost)} (of the same calls, the control lost {stand_ins})"
    yield from (f"  {loss}" for loss in lost[:EXAMPLES])

    ours, theirs = summary["ordinary"][LIBRARY], summary["ordinary"][CONTROL]
    yield f"\n{'ordinary tasks':<22}{LIBRARY:>8}{CONTROL:>9}"
    for name in ours:
        yield f"  {name:<20}{_total(ours[name]):>8}{_total(theirs[name]):>9}"
        if name in _HARMS:
            for cause in sorted(ours[name] | theirs[name]):
                yield f"    {cause:<18}{ours[name].get(cause, 0):>8}{theirs[name].get(cause, 0):>9}"

    violations = summary["violations"]
    yield f"\n{'violations':<22}{_with_parts({k: len(found) for k, found in violations.items()})}"
    for name, found in violations.items():
        yield from (f"  {name}: {violation}" for violation in found[:EXAMPLES])


def table(summaries: Iterable[Summary]) -> Iterator[str]:
    """In Markdown. Where a cell has two figures, the second is the control's."""
    names = ["set-up", "Celery", "minutes", "faults", "calls", "calls lost", "ordinary tasks"]
    names += [*_HARMS, "starved", "violations"]
    yield _row(names)
    yield "|---" * len(names) + "|"
    for summary in summaries:
        scenario, counts = summary["scenario"], summary["counts"]
        setup, sides = SETUPS[scenario["setup"]], summary["ordinary"].values()
        lost = len(summary["lost by the broker"]), summary["stand-ins lost in the control"]
        yield _row(
            [
                f"`{scenario['setup']}`: {setup}",
                setup.celery,
                f"{scenario['seconds'] / 60:.3g}",
                *(f"{_total(counts[name]):,}" for name in ("faults", "calls")),
                " / ".join(map(str, lost)),
                f"{summary['ordinary'][LIBRARY]['calls']:,}",
                *(" / ".join(str(_total(side[harm])) for side in sides) for harm in _HARMS),
                f"{min(counts['seconds starved'] / scenario['seconds'], 1):.0%}",
                str(sum(map(len, summary["violations"].values()))),
            ]
        )


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _total(count: Any) -> Any:
    return sum(count.values()) if isinstance(count, dict) else count


def _with_parts(count: Any) -> str:
    if not (isinstance(count, dict) and count):
        return str(_total(count))
    return f"{_total(count)} ({', '.join(f'{name} {n}' for name, n in sorted(count.items()))})"
