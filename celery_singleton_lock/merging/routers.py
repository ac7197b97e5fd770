"""Headers that a router in ``task_routes`` adds to a call.

Celery prefers a call's own options to its route's, and does not merge the two sets of headers. So
this library's header must not be among the call's options while the router is asked: it would
displace the router's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from celery.app.routes import MapRoute, Router

from ..config.headers import HEADER


def may_add_headers(router: Any) -> bool:
    """Only a table of routes can be told apart from one that does. A function can do anything."""
    return type(router) is not Router or any(
        type(route) is not MapRoute or _has_headers(route) for route in router.routes
    )


@lru_cache(maxsize=64)
def _has_headers(table: MapRoute) -> bool:
    routes = (*table.map.values(), *table.patterns.values())
    return any(isinstance(route, Mapping) and "headers" in route for route in routes)


class HeaderAddingRouter:
    """Asks the real router as plain Celery would, and then adds this library's header.

    ``header_for`` is given the message's other headers, and returns that one.
    """

    def __init__(self, router: Any, header_for: Callable[[Mapping[str, Any]], object]) -> None:
        self._router, self._header_for = router, header_for

    def route(self, options: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        headers = dict(options.pop("headers", None) or {})
        headers.pop(HEADER, None)
        if headers:
            options["headers"] = headers
        routed = self._router.route(options, *args, **kwargs)
        headers = routed.get("headers") or {}
        return {**routed, "headers": {**headers, HEADER: self._header_for(headers)}}
