"""Reads a workload's secrets for a command that starts no engine."""

import json

from tpustack.control.plan import Plan
from tpustack.environment.job import secret_values
from tpustack.project.workspace import Workspace


def read_secrets(workspace: Workspace, plan: Plan) -> dict[str, str]:
    """Take each from the stack's config, or else from the environment."""
    names = plan.job.secrets if plan.job else []
    configured = {}
    if plan.stack.secrets.keys() & set(names):
        configured = json.loads(workspace.pulumi("config", "get", "tpustack:secrets", "--stack", workspace.stack))
    return secret_values(
        names, {name: value if isinstance(value, str) else json.dumps(value) for name, value in configured.items()}
    )
