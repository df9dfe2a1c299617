"""Names values by their content."""

import hashlib
import json


def digest_of(*values: object) -> str:
    """Return a digest of JSON-like values. Digests are stored, so this never changes."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
