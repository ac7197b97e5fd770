"""Works out which job a question is about, as in ``lock_status(7)``. Unlike a call, a question may
leave out the arguments that are no part of the identity.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..patches import internals
from . import locks
from .forms import CARRIED_AS_IS, as_received

if TYPE_CHECKING:
    from celery import Task

    from .options import Options


class AskedJob(NamedTuple):
    #: None under ``"allow"``.
    identity: str | None
    #: The named locks that follow from the arguments that were given, and from the defaults.
    locks: Sequence[locks.PermitSpec]
    #: Whether a lock's name depends on an argument that was left out, and is no part of the
    #: identity. The job may then have been called with any value for it, and so have other locks.
    may_have_other_locks: bool


def _needed_for_locks(options: Options) -> set[str]:
    """The parameters from which the names of a task's locks are made."""
    names = {name for lock in options.locks for name in locks.parameters_in(lock.name)}
    return names | (options.locks_function.needs if options.locks_function else set())


def same_locks_in_job(options: Options) -> bool:
    """Whether all calls of one job are sure to have the same named locks."""
    identity = options.identity
    if identity.is_whole or not (needed := _needed_for_locks(options)):
        return True
    return not options.has_identity_function and needed <= identity.needs


def job_asked_about(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> AskedJob:
    """Raises ``TypeError`` if the arguments do not fit the task, or lack one that it needs."""
    options = task.singleton_options
    identity, parameters = options.identity, options.identity.parameters
    for_locks = _needed_for_locks(options)
    # Under "allow" there is no identity, and the question can only be about the call's locks.
    needed = identity.needs if options.policy.excludes else for_locks
    left_out, missing = parameters.left_out(args, kwargs)
    may_have_other_locks = bool((for_locks - needed) & left_out)
    if not missing or needed & missing:
        job = options.job_of_call(args, kwargs)
        if not job.fits:
            internals.check_arguments(task, args, kwargs)
        return AskedJob(job.identity, job.locks, may_have_other_locks)
    args, kwargs = parameters.completed(args, kwargs, missing)
    if not for_locks & missing:
        job = options.job_of_call(args, kwargs)
        return AskedJob(job.identity, job.locks, may_have_other_locks)
    # Some locks cannot be named, at which job_of_call would raise. So this takes its steps for the
    # identity, and for those locks that can be.
    arguments = parameters.bind(*internals.dump_models(task, args, kwargs, task.serializer))
    for name, value in arguments.items():
        is_used = name in identity.uses or name in for_locks
        if is_used and type(value) not in CARRIED_AS_IS and not parameters.is_default(name, value):
            arguments[name] = as_received(value, task.serializer)
    known = [lock for lock in options.locks if not locks.parameters_in(lock.name) & missing]
    return AskedJob(identity.of(arguments), locks.permit_specs(known, arguments), True)
