"""Arguments as the scripts take them: JSON, with times in milliseconds."""

from __future__ import annotations

import json
from typing import Any

# A task id or a name can have a lone surrogate. The scripts' JSON decoder refuses the \u escape of
# one, but accepts its raw bytes, so text is not escaped to ASCII.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, ensure_ascii=False).encode
_decode = json.JSONDecoder().raw_decode


def ms(seconds: float) -> int:
    return int(seconds * 1000)


def encode(value: Any) -> str:
    return _encode(value)


def present(**fields: Any) -> dict[str, Any]:
    """The fields whose values are true. A script tests whether a field is there, and could not
    test its value in the same way: to Lua, 0, "" and JSON's null are all true."""
    return {name: value for name, value in fields.items() if value}


def arguments(fields: dict[str, Any], **encoded: str) -> bytes:
    """A script's ``args``, as one JSON object. The values in ``encoded`` are JSON already, which
    lets a holder or a message be encoded once for all its requests."""
    parts = [f'"{name}":{text}' for name, text in encoded.items()]
    if fields:
        parts.append(_encode(fields)[1:-1])
    return f"{{{','.join(parts)}}}".encode("utf-8", "surrogatepass")


def decode(reply: bytes) -> Any:
    try:
        text = reply.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # The reply has text from a damaged key, which can be any bytes.
        text = reply.decode("utf-8", "replace")
    return _decode(text)[0]
