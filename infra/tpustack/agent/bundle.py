"""Packs this package for a worker, where it runs as `python3 -IS FOLDER COMMAND`."""

from __future__ import annotations

import hashlib
import io
import tarfile
from functools import lru_cache
from pathlib import Path

_LAUNCHER = b"from tpustack_agent.main import main\n\nmain()\n"


def _files() -> dict[str, bytes]:
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return {"__main__.py": _LAUNCHER, **{f"tpustack_agent/{path.name}": path.read_bytes() for path in modules}}


@lru_cache(maxsize=None)
def version() -> str:
    return hashlib.sha256(b"".join(_files().values())).hexdigest()[:16]


@lru_cache(maxsize=None)
def archive() -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in _files().items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
