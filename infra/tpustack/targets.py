"""The one place that tells Google Cloud from the rehearsal."""

from functools import cache

from tpustack.gcp.context import Cloud
from tpustack.gcp.credentials import GoogleTokens


@cache
def connect(target: str, project: str, impersonate: str | None) -> Cloud:
    """Calls nothing on Google. For a `local` target it starts the rehearsal cloud if that is not running."""
    if target == "local":
        from tpustack.rehearsal.client import Rehearsal

        return Rehearsal.join().cloud(project)
    return Cloud(project, GoogleTokens(impersonate))
