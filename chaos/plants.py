"""Faults that are planted in a copy of the package, to show that each check can fail in a real run.

A plant whose place in the source has gone raises an error before anything runs.
"""

import ast
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness import package_of, reaper


class Edit(NamedTuple):
    #: The place, for a person to read.
    place: str
    pattern: str
    #: Takes a file's text, and returns it edited, or unchanged if the place is not in it.
    apply: Callable[[str], str]


def python(name: str, code: str, pattern: str = "*.py") -> Edit:
    """Puts one line at the start of the function ``name``, which may be ``Class.method``."""

    def functions(tree: ast.Module) -> Iterator[tuple[str, ast.stmt]]:
        for node in tree.body:
            yield getattr(node, "name", ""), node
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                yield f"{node.name}.{getattr(member, 'name', '')}", member

    def apply(text: str) -> str:
        lines, is_named = text.split("\n"), f"def {name.rpartition('.')[2]}(" in text
        if function := is_named and dict(functions(ast.parse(text))).get(name):
            first = function.body[0]
            lines.insert(first.lineno - 1, " " * first.col_offset + code)
        return "\n".join(lines)

    return Edit(name, pattern, apply)


def lua(name: str, code: str) -> Edit:
    """Puts one line at the start of the scripts' function ``name``."""
    start = re.compile(rf"^local function {name}\(.*\)$", re.MULTILINE)
    return Edit(name, "*.lua", lambda text: start.sub(rf"\g<0>\n  do {code} end", text))


def replace(pattern: str, old: str, new: str) -> Edit:
    return Edit(old, pattern, lambda text: text.replace(old, new))


class Plant(NamedTuple):
    #: The name of the check that has to catch it.
    check: str
    edit: Edit
    #: A run that shows it soon. The fields are those of a ``Scenario``.
    kinds: tuple[str, ...]
    faults: tuple[str, ...] = ()
    setup: str = "redis"
    seconds: float = 5
    rate: float = 8
    ordinary_rate: float = 2
    calm: float = 1

    def edited(self) -> tuple[Path, str]:
        """The one file that it changes, and that file's new text."""
        texts = {path: path.read_text() for path in package_of("current").rglob(self.edit.pattern)}
        edits = ((path, self.edit.apply(text)) for path, text in texts.items())
        found = [(path, text) for path, text in edits if text != texts[path]]
        if len(found) != 1:
            raise LookupError(f"{len(found)} files have {self.edit.place!r}, and a plant needs one")
        return found[0]

    def copy_of_package(self) -> Path:
        source, (path, text) = package_of("current"), self.edited()
        copy = shutil.copytree(source, reaper.scratch_directory("planted").resolve() / source.name)
        (copy / path.relative_to(source)).write_text(text)
        return copy


_ONE_IN_FIVE = "__import__('random').random() < 0.2"
_IS_ORDINARY = "(raw.headers.get('task') or '').startswith('chaos.ordinary')"
_FENCE = "local fence, cap = next_number(),"

PLANTS = {
    "lock-admits-all": Plant("overlap", lua("has_room", "return true"), ("transfer", "limited")),
    "fence-given-twice": Plant(
        "fence_order", replace("*.lua", _FENCE, "local fence, cap = '1',"), ("transfer",)
    ),
    "fence-shrinks": Plant(
        "lost_update",
        replace("*.lua", _FENCE, "local fence, cap = digits(8e15 - next_number()),"),
        ("transfer",),
    ),
    "give-back-dropped": Plant(
        "lost_call",
        python("Broker._end", "ending = 'acknowledge' if ending == 'give_back' else ending"),
        ("wait",),
        ("rolling_deploy",),
        seconds=8,
        rate=20,
        calm=0.5,
    ),
    "acknowledged-early": Plant(
        "lost_call",
        python("Broker.free_prefetch_slot", "return self.acknowledge(message)"),
        ("wait",),
        ("kill_worker",),
        seconds=8,
        rate=20,
        calm=0.5,
    ),
    "given-back-with-its-age": Plant(
        "lost_call",
        python("RabbitBroker._needs_a_copy", "return False"),
        ("wait",),
        ("rolling_deploy",),
        "classic-4-limits",
        seconds=30,
        rate=20,
    ),
    "rerun-joins": Plant(
        "stale_result",
        replace("*.py", 'Policy("rerun", ', 'Policy("rerun", joins_running=True, '),
        ("rerun",),
    ),
    "newest-replaced": Plant("stale_arguments", lua("is_replaced", "return true"), ("latest",)),
    "marker-deleted": Plant(
        "ran_twice",
        lua("leave_marker", "redis.call('DEL', key) return"),
        ("wait", "limited"),
        ("silence_broker",),
        "redis-prefix",
        seconds=20,
        rate=12,
        calm=0.2,
    ),
    "keys-never-expire": Plant("left_behind", lua("keep_until", "return"), ("latest", "join")),
    "worker-exits": Plant(
        "crash",
        python("Broker.free_prefetch_slot", f"{_ONE_IN_FIVE} and __import__('os')._exit(3)"),
        ("wait",),
    ),
    "default-address": Plant(
        "stray_connection",
        # The guard refuses it. The port is outside the harness's range, and the plant's own.
        python(
            "Broker.start",
            "import socket; own = socket.create_server(('127.0.0.1', 0)); "
            "exec('try: socket.create_connection(own.getsockname())\\nexcept OSError: pass')",
        ),
        ("join",),
        seconds=1,
    ),
    "dead-worker-ignored": Plant(
        "stranded",
        python("Recovery._recover", "return"),
        # Not "wait", whose line would stand still for a lease at each stranded message, so that the
        # run could end before it had settled.
        ("limited",),
        ("kill_worker",),
        seconds=6,
        rate=12,
        calm=0.5,
    ),
    "line-unordered": Plant(
        "out_of_order",
        lua("put_placeholder", "return digits(2e15 - next_number())"),
        ("wait",),
    ),
    "headers-ignored": Plant(
        "wrong_tenant", python("counted", "return {}", "headers.py"), ("join", "rerun"), rate=20
    ),
    "rate-ignored": Plant("too_fast", lua("rates_at", "return nil"), ("rated",)),
    "debounce-ignored": Plant("too_soon", lua("apply_max_wait", "return now"), ("debounced",)),
    "restart-unheard": Plant(
        "not_restarted", python("Store.outranked", "return []"), ("restart",), seconds=8, rate=4
    ),
    "cancel-ends-later-calls": Plant(
        "wrongly_cancelled",
        lua("is_cancelled", "return jobs[1] and jobs[1].state.cancelled"),
        ("cancelled",),
        seconds=10,
        rate=30,
    ),
    "cancel-unheard": Plant("not_cancelled", lua("is_cancelled", "return false"), ("cancelled",)),
    "lock-wait-ignored": Plant(
        "gave_up_early", lua("limit_wait", "message.lock_wait = 0"), ("impatient",)
    ),
    "workflow-lets-go": Plant(
        "interleaved",
        replace("hold_for_workflow.lua", "true, permit.cap, permit.cap", "true, now + 1, now + 1"),
        ("spanning", "transfer"),
    ),
    "ordinary-dropped": Plant(
        "ordinary_lost",
        python(
            "RabbitBroker._deliver",
            f"if {_IS_ORDINARY} and {_ONE_IN_FIVE}: "
            "return self._channel.basic_ack(raw.delivery_tag)",
        ),
        ("join",),
        setup="classic-3",
        ordinary_rate=8,
    ),
    "heartbeat-shortened": Plant(
        "ordinary_repeated",
        python("RabbitBroker.__init__", "consumer.amqheartbeat = 2"),
        ("join",),
        ("stall_main",),
        "classic-4",
        seconds=25,
        rate=1,
        ordinary_rate=8,
        calm=0.5,
    ),
    "loop-blocked": Plant(
        "ordinary_delayed",
        python("Broker._deliver", "__import__('time').sleep(3.5)"),
        ("join",),
        seconds=40,
        rate=0.1,
        ordinary_rate=1.5,
    ),
}
