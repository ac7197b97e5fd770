"""The locks of a workflow step, when a job spans that workflow and holds its locks until the end.

A step that names one of the spanning job's locks must not wait for that job, which is waiting for
the step. So the job's permit does not count against the step. The step still takes a permit of its
own, which keeps others out if the spanning job's permit ends first.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

from ..config.locks import PermitSpec
from ..store import Holder
from ..store.holder import WORKFLOW_STEPS

#: Each step's message has a Celery stamp whose name is this prefix and the spanning job's token.
#: The stamp's value describes that job. Queued messages carry these bytes, so they cannot change.
STAMP = "singleton_host_"
#: The same for the messages that the workflow's last step sends for the job: the next step of the
#: job's own chain, and its callbacks. They are cancelled with the job, but must wait for its locks.
SUCCESSOR_STAMP = "singleton_after_"


def spanning_jobs_of(request: Any) -> dict[str, Any]:
    """The jobs that span the workflow of which this request is a step, by their tokens."""
    stamps = request.stamps if isinstance(request.stamps, dict) else {}
    return {key.removeprefix(STAMP): job for key, job in stamps.items() if key.startswith(STAMP)}


def ended_with(request: Any) -> list[str]:
    """The tokens of the spanning jobs whose cancel also ends this request."""
    stamps = request.stamps if isinstance(request.stamps, dict) else {}
    prefixes = STAMP, SUCCESSOR_STAMP
    return [key.removeprefix(each) for key in stamps for each in prefixes if key.startswith(each)]


def as_workflow_step(holder: Holder, spanning_jobs: dict[str, Any]) -> Holder:
    """The holder as a step of these spanning jobs' workflows.

    Steps skip the line of a lock that their spanning job holds, so that line cannot order them. For
    each named lock, a step therefore first takes an extra lock with the same limit, which only the
    steps of the same workflow use.
    """
    named = [spec for spec in holder.permit_specs if spec.lock]
    if not (spanning_jobs and named):
        return holder
    tokens = sorted(spanning_jobs)
    among_steps = [
        PermitSpec(_hash(f"{tokens} {spec.name}"), spec.limit, spec.label, WORKFLOW_STEPS)
        for spec in named
    ]
    jobs = [spec for spec in holder.permit_specs if not spec.lock]
    return replace(holder, permit_specs=[*jobs, *among_steps, *named], spanning_tokens=tokens)


def _hash(text: str) -> str:
    return hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
