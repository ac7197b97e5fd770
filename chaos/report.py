"""The counts of a run, and its violations."""

from collections import Counter
from collections.abc import Iterable, Iterator

from chaos.checker import excused_calls, has_ended
from chaos.history import History

EXAMPLES = 5


def lines(history: History, violations: dict[str, list[str]]) -> Iterator[str]:
    events, runs = history.events, history.runs.values()
    results = (history.results.get(call.get("id"), {}) for call in history.calls)
    dropped = excused_calls(history)
    counts = {
        "calls": _tally(call["kind"] for call in history.calls),
        "calls by version": _tally(call["version"] for call in history.calls),
        "calls by tenants": _tally(call["tenant"] for call in history.calls if call["tenant"]),
        "outcomes": _tally(r.get("error") or r.get("state", "none") for r in results),
        "runs": _tally(run.node for run in runs),
        "runs by version": _tally(run.version for run in runs),
        "runs cut short": sum(run.end is None for run in runs),
        "runs restarted": sum(run.restarted is not None for run in runs),
        "workflows": len(events["workflow"]),
        "merges": _tally(map(_kind_of_merge, events["merged"])),
        "faults": _tally(fault["kind"] for fault in events["fault"]),
        "leases lost": len(events["lost"]),
        "writes": sum(len(counter["writes"]) for counter in events["counter"]),
        "fenced-off writes": len(events["fenced"]),
        "lost by the broker": sum(
            call["call"] in dropped and not has_ended(history, call) for call in history.calls
        ),
        "stranded": _tally(event["task"].rpartition(".")[2] for event in events["stranded"]),
        "violations": _tally(name for name, found in violations.items() for _ in found),
    }
    for name, count in counts.items():
        yield f"{name:<20}{count}"
    for name, found in violations.items():
        for violation in found[:EXAMPLES]:
            yield f"  {name}: {violation}"


def _kind_of_merge(merge: dict) -> str:
    if not merge["into"]:
        return "replaced"
    return "followed" if merge["id"] else "joined"


def _tally(names: Iterable[str]) -> str:
    counts = Counter(names)
    parts = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
    return f"{counts.total()} ({parts})" if counts else "0"
