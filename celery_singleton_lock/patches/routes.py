"""The undocumented contents of Celery's router."""

from __future__ import annotations

from typing import Any

from celery.app.routes import MapRoute, Router

from . import patch
from .checks import expect_attributes


@patch("the task router")
def check_router() -> None:
    """A route may add headers to a call, and those can change which job the call is. The library
    reads the routing tables to learn that none does, because it can then merge a call sooner.

    If Celery changes them: a call of a singleton task raises ``AttributeError`` as it reads them.
    """
    expect_attributes(Router(), "routes")
    expect_attributes(MapRoute({}), "map", "patterns")


def tables_of(router: Any) -> list[MapRoute] | None:
    """Returns the router's tables, or None if it routes by anything else, such as a function."""
    if type(router) is not Router:
        return None
    tables = list(router.routes)
    return tables if {MapRoute}.issuperset(map(type, tables)) else None


def routes_in(table: MapRoute) -> list[Any]:
    """Returns each route of a table: a queue's name, or a dict of options for ``apply_async``."""
    return [*table.map.values(), *table.patterns.values()]
