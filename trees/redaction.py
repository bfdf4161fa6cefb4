"""Keep the values of granted variables out of everything that is stored."""

import json
from collections.abc import Mapping

SHORTEST_SECRET = 8  # anything shorter is a setting, and hiding every "1" would wreck the text


def redact(data: bytes, variables: Mapping[str, str]) -> bytes:
    """Each value becomes its variable's name, whether it stands as plain text or inside JSON strings."""
    for name, value in variables.items():
        for _ in range(3) if len(value) >= SHORTEST_SECRET else ():
            data, value = data.replace(value.encode(), f"${name}".encode()), json.dumps(value)[1:-1]
    return data
