"""What every measure is given: the run's options, its rigs, and rounds in which they alternate."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import psutil

from benchmarks.rig import Rig
from benchmarks.table import Figures, Table

WARM_UP = 200
#: A virtual machine's host can give its cores to other guests, which may halve a rate. A trial
#: from which it has stolen more than this share of a core is repeated, up to that many tries.
_MOST_STOLEN, _MOST_TRIES = 0.05, 4


@dataclass
class Bench:
    contenders: list[str]
    rounds: int | None
    scale: float
    concurrency: int
    lease: float
    _shared: dict[str, Rig] = field(default_factory=dict)
    _cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def close(self) -> None:
        self._cleanup.close()
        self._shared.clear()

    def size(self, usual: int) -> int:
        return max(round(usual * self.scale), 4)

    def rigs(self, names: Iterable[str]) -> list[Rig]:
        """The usual rigs of those that take part. They last for the whole run."""
        names = [name for name in names if name in self.contenders]
        missing = [name for name in names if name not in self._shared]
        started = self._cleanup.enter_context(self.new_rigs(missing))
        self._shared.update(zip(missing, started, strict=True))
        return [self._shared[name] for name in names]

    @contextlib.contextmanager
    def new_rigs(self, names: Iterable[str], **options) -> Iterator[list[Rig]]:
        """Warm rigs for a measure that needs other options, or would spoil the usual ones."""
        options = {"concurrency": self.concurrency, "lease": self.lease} | options
        with contextlib.ExitStack() as stack:
            rigs = [Rig(name, **options) for name in names if name in self.contenders]
            for rig in rigs:
                stack.callback(rig.close)
                rig.launch()
            for rig in rigs:
                rig.wait_ready()
            for rig in rigs:
                jobs = rig.number(self.size(WARM_UP))
                rig.send("empty", jobs)
                rig.finish(jobs)
            yield rigs

    def alternate(
        self, title: str, trials: Mapping[str, Callable[[], Figures]], rounds: int
    ) -> Table:
        """Runs each trial once a round. Each round starts with the next one."""
        table, labels = Table(title, {label: [] for label in trials}), list(trials)
        for _ in range(self.rounds or rounds):
            for label in labels:
                table.rows[label].append(_least_disturbed(trials[label]))
            labels = labels[1:] + labels[:1]
        return table

    def compare(
        self, title: str, rigs: list[Rig], trial: Callable[[Rig], Figures], rounds: int
    ) -> Table:
        return self.alternate(title, {rig.contender: partial(trial, rig) for rig in rigs}, rounds)


def _least_disturbed(trial: Callable[[], Figures]) -> Figures:
    """The figures of the try from which the host has stolen the least time, whatever they are. A
    trial that gives no rate is run once."""
    tries: list[tuple[float, Figures]] = []
    for _ in range(_MOST_TRIES):
        stolen, started = _seconds_stolen(), time.monotonic()
        figures = trial()
        share = (_seconds_stolen() - stolen) / (time.monotonic() - started)
        tries.append((share, figures))
        if share <= _MOST_STOLEN or not any(column.endswith("/s") for column in figures):
            break
    return min(tries, key=lambda each: each[0])[1]


def _seconds_stolen() -> float:
    return getattr(psutil.cpu_times(), "steal", 0)  # Only Linux reports it.
