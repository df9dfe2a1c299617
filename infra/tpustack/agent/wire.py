"""Messages between client and agent: a line of JSON, then `bytes` raw bytes if it announces any."""

from __future__ import annotations

import json
from typing import Any, Dict

Json = Dict[str, Any]


class RefusedError(Exception):
    """Something that the agent will not or cannot do, in words for the user."""


def encode(message: Json, payload_size: int = 0) -> bytes:
    return json.dumps({**message, "bytes": payload_size} if payload_size else message).encode() + b"\n"
