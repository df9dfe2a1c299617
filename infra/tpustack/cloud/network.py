"""Read-only questions about a project's network, and OS Login."""

import time
from dataclasses import dataclass

from tpustack.cloud.context import Cloud
from tpustack.cloud.failures import ApiError, Kind
from tpustack.cloud.http import Json, Service
from tpustack.config.stack import NetworkConfig
from tpustack.errors import TpustackError
from tpustack.progress import Progress

IAP_RANGE = "35.235.240.0/20"


def network_path(config: NetworkConfig, project: str) -> str:
    return _path(config.network, f"projects/{config.project or project}/global/networks")


def subnetwork_path(config: NetworkConfig, project: str, region: str) -> str:
    """With none named, the one that an auto-mode network has in every region."""
    name = config.subnetwork or config.network.rpartition("/")[2]
    return _path(name, f"projects/{config.project or project}/regions/{region}/subnetworks")


def _path(name: str, collection: str) -> str:
    return name[name.index("projects/") :] if "projects/" in name else f"{collection}/{name.rpartition('/')[2]}"


@dataclass(frozen=True)
class SshRules:
    sources: list[str]
    under_policy: bool  # a firewall policy, which may allow more than the network's own rules


class NetworkApi:
    def __init__(self, cloud: Cloud, progress: Progress | None = None) -> None:
        self._cloud = cloud
        self._progress = progress
        self._compute = Service(cloud, "compute", progress)

    def ssh_rules(self, network: str, tags: list[str]) -> SshRules:
        reply = self._compute.call("GET", f"compute/v1/{network}/getEffectiveFirewalls")
        rules = [rule for rule in reply.get("firewalls", []) if _admits_ssh(rule, tags)]
        sources = [source for rule in rules for source in rule.get("sourceRanges", [])]
        return SshRules(sources, bool(reply.get("firewallPolicys")))

    def has_private_access(self, subnetwork: str) -> bool:
        return bool(self._compute.call("GET", f"compute/v1/{subnetwork}").get("privateIpGoogleAccess"))

    def project_uses_os_login(self) -> bool:
        try:
            project = self._compute.call("GET", f"compute/v1/projects/{self._cloud.project}")
        except ApiError as error:
            if error.kind in (Kind.PERMISSION, Kind.API_DISABLED):
                return False  # if it is on after all, the wait for SSH says so
            raise
        items = project.get("commonInstanceMetadata", {}).get("items", [])
        return any(item["key"] == "enable-oslogin" and item.get("value", "").lower() == "true" for item in items)

    def caller(self) -> str:
        token = self._cloud.tokens.headers()["authorization"].removeprefix("Bearer ")
        # In the body, so that the token is in no URL.
        info = Service(self._cloud, "oauth2", self._progress).send(
            "POST", "tokeninfo", {}, data={"access_token": token}
        )
        if email := info.json().get("email"):
            return str(email)
        raise TpustackError("OS Login needs credentials with the userinfo.email scope. Log in again with it.")

    def import_login_key(self, public_key: str, lifetime: float) -> str:
        """Add the key to the caller's OS Login profile, and return the user name that it opens."""
        body = {"key": public_key, "expirationTimeUsec": str(int((time.time() + lifetime) * 1e6))}
        path = f"v1/users/{self.caller()}:importSshPublicKey"
        reply = Service(self._cloud, "oslogin", self._progress).call("POST", path, body, projectId=self._cloud.project)
        accounts = reply.get("loginProfile", {}).get("posixAccounts", [])
        if not accounts:
            raise TpustackError("Your OS Login profile has no POSIX account. Ask your administrator to create one.")
        return str(max(accounts, key=lambda account: account.get("primary", False))["username"])


def _admits_ssh(rule: Json, tags: list[str]) -> bool:
    if rule.get("disabled") or rule.get("direction", "INGRESS") != "INGRESS":
        return False
    if rule.get("targetTags") and not set(rule["targetTags"]) & set(tags):
        return False
    tcp = [allowed for allowed in rule.get("allowed", []) if allowed["IPProtocol"] in ("tcp", "6", "all")]
    spans = [span.split("-") for allowed in tcp for span in allowed.get("ports", ["0-65535"])]
    return any(int(span[0]) <= 22 <= int(span[-1]) for span in spans)
