"""Which APIs a stack uses, and which permissions its user and its workers need."""

from tpustack.config.stack import StackConfig

# Queued resources have no permissions of their own; those for nodes cover them.
RELEASE_PERMISSIONS = ["tpu.nodes.delete", "tpu.nodes.get"]


def makes_account(config: StackConfig) -> bool:
    return config.manage.service_account and not config.tpu.service_account and config.tpu.create != "existing"


def makes_grants(config: StackConfig) -> bool:
    return config.manage.iam and (makes_account(config) or config.tpu.service_account is not None)


def services(config: StackConfig) -> list[str]:
    project_grants = makes_grants(config) and (makes_account(config) or config.job.releases_slice)
    used = {
        "tpu": True,
        "compute": True,
        "storage": config.bucket,
        "artifactregistry": config.registry,
        "iam": makes_account(config) or project_grants,
        "cloudresourcemanager": project_grants,
        "iap": config.network.access == "iap",
        "oslogin": config.network.os_login,
    }
    return [name for name, needed in used.items() if needed]
