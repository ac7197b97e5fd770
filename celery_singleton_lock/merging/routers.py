"""Headers that a router in ``task_routes`` adds to a call.

Celery prefers a call's own options to its route's, and does not merge the two sets of headers. So
this library's header must not be among the call's options while the router is asked: it would
displace the router's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from ..config.headers import HEADER
from ..patches.routes import routes_in, tables_of


def may_add_headers(router: Any) -> bool:
    """False only if the router consists of tables, and no route in them has ``headers``.

    A routing function could return anything, so it is assumed to add headers.
    """
    tables = tables_of(router)
    return tables is None or any(map(_has_headers, tables))


@lru_cache(maxsize=64)
def _has_headers(table: Any) -> bool:
    return any(isinstance(route, Mapping) and "headers" in route for route in routes_in(table))


class HeaderAddingRouter:
    """Asks the real router as plain Celery would, and then adds this library's header.

    ``header_for`` is given the message's other headers, and returns the value of this library's.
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
