"""Decorators as apps put them on tasks. All but one show the signature of what they wrap."""

import functools
import inspect


def with_db(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("connection", *args, **kwargs)

    return wrapper


def with_db_second(function):
    @functools.wraps(function)
    def wrapper(first, *args, **kwargs):
        return function(first, "connection", *args, **kwargs)

    return wrapper


def with_db_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, db="connection", **kwargs)

    return wrapper


def with_db_prepended(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        args = ("connection",) + args  # noqa: RUF005
        return function(*args, **kwargs)

    return wrapper


def with_db_unseen(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return functools.partial(function, "connection")(*args, **kwargs)

    return wrapper


def with_db_declared(function):
    wrapper, shown = with_db(function), inspect.signature(function)
    wrapper.__signature__ = shown.replace(parameters=list(shown.parameters.values())[1:])
    return wrapper


def takes_tenant(function):
    @functools.wraps(function)
    def wrapper(tenant, *args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        finally:
            wrapper.last = function.__name__

    return wrapper
