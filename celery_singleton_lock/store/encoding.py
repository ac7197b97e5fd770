"""Arguments as the scripts take them: JSON, with times in milliseconds."""

from __future__ import annotations

import json
from json.encoder import encode_basestring
from typing import Any

# A task id or a name can have a lone surrogate. The scripts' JSON decoder refuses the \u escape of
# one, but accepts its raw bytes, so text is not escaped to ASCII.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, ensure_ascii=False).encode
_decode = json.JSONDecoder().raw_decode
#: Encodes a string as ``encode`` does, at a fraction of the cost.
quote = encode_basestring


def ms(seconds: float) -> int:
    return int(seconds * 1000)


def encode(value: Any) -> str:
    return _encode(value)


def present(**fields: Any) -> dict[str, Any]:
    """The fields whose values are true. A script tests whether a field is there, and could not
    test its value in the same way: to Lua, 0, "" and JSON's null are all true."""
    return {name: value for name, value in fields.items() if value}


def members(fields: dict[str, Any]) -> str:
    """The fields as the members of a JSON object, without its braces. Such text can be cached, and
    joined to other members with a comma."""
    return _encode(fields)[1:-1]


def arguments(fields: dict[str, Any], **encoded: str) -> bytes:
    """A script's ``args``, as one JSON object. The values in ``encoded`` are JSON already, which
    lets a holder or a message be encoded once for all its requests."""
    parts = [members(fields)] if fields else []
    for name, text in encoded.items():
        parts.append(f'"{name}":{text}')
    return f"{{{','.join(parts)}}}".encode("utf-8", "surrogatepass")


def decode(reply: bytes) -> Any:
    try:
        text = reply.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # The reply has text from a damaged key, which can be any bytes.
        text = reply.decode("utf-8", "replace")
    return _decode(text)[0]
