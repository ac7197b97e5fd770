"""Arguments as the scripts take them: JSON, with times in milliseconds."""

from __future__ import annotations

import json
from typing import Any

# Not escaped to ASCII: Redis's decoder refuses the escape of a lone surrogate, but takes its bytes.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, ensure_ascii=False).encode
_decode = json.JSONDecoder().raw_decode


def ms(seconds: float) -> int:
    return int(seconds * 1000)


def encode(value: Any) -> str:
    return _encode(value)


def present(**fields: Any) -> dict[str, Any]:
    """Leaves out what is unset. To Lua, 0, "" and JSON's null are all true."""
    return {name: value for name, value in fields.items() if value}


def arguments(fields: dict[str, Any], **encoded: str) -> bytes:
    """One JSON object of these fields, and of those that are JSON already."""
    parts = [f'"{name}":{text}' for name, text in encoded.items()]
    if fields:
        parts.append(_encode(fields)[1:-1])
    return f"{{{','.join(parts)}}}".encode("utf-8", "surrogatepass")


def decode(reply: bytes) -> Any:
    try:
        text = reply.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # It quotes a damaged key.
        text = reply.decode("utf-8", "replace")
    return _decode(text)[0]
