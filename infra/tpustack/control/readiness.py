"""Whether a project is ready for a stack. Every call is a read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tpustack.capacity.access import network_problems, ssh_sources_to_add
from tpustack.capacity.cloud_tpu import open_backend
from tpustack.config.permissions import services, user_needs
from tpustack.config.stack import StackConfig
from tpustack.core.errors import TpustackError
from tpustack.core.progress import Progress
from tpustack.gcp.context import Cloud
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.network import NetworkApi, SshRules
from tpustack.gcp.project import ProjectApi
from tpustack.gcp.tpu import TpuApi

_API_RETRY = 10  # seconds: somebody is watching, and can ask again


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "failed"]
    topic: str
    text: str
    fixes: Sequence[str] = ()


class _PlannedNetwork(NetworkApi):
    """The network as it will be once the stack has added its own rule."""

    planned: Sequence[str] = ()

    def ssh_rules(self, network: str, tags: list[str]) -> SshRules:
        rules = super().ssh_rules(network, tags)
        return replace(rules, sources=[*rules.sources, *self.planned])


class Readiness:
    def __init__(self, cloud: Cloud, config: StackConfig, progress: Progress) -> None:
        cloud = cloud.retrying_for(_API_RETRY)
        self._cloud = cloud
        self._config = config
        self._project = ProjectApi(cloud, progress)
        self._tpus = TpuApi(cloud, progress)
        self._networks = _PlannedNetwork(cloud, progress)
        self._member = "user:YOUR_EMAIL"
        self._os_login = bool(config.network.os_login)

    def findings(self) -> Iterator[Finding]:
        credentials = self._credentials()
        yield credentials
        checks = {
            "APIs": self._apis,
            "OS Login": self._login,  # before the permissions, which depend on it
            "permissions": self._permissions,
            "network": self._network,
            "hardware": self._existing if self._config.tpu.create == "existing" else self._offers,
        }
        for topic, check in checks.items() if credentials.level == "ok" else []:
            try:
                yield from check()
            except ApiError as error:
                # The checks of APIs and permissions report these two, with their fixes.
                if error.kind in (Kind.API_DISABLED, Kind.PERMISSION):
                    yield Finding("warning", topic, f'not checked: "{error.words}"')
                else:
                    yield Finding("failed", topic, str(error))

    def _credentials(self) -> Finding:
        try:
            self._cloud.tokens.headers()
        except (TpustackError, OSError) as error:
            return Finding("failed", "credentials", str(error))
        try:
            email = self._networks.caller()
        except TpustackError as error:
            if isinstance(error, ApiError) and error.kind in (Kind.UNAUTHENTICATED, Kind.TRANSIENT):
                return Finding("failed", "credentials", str(error))
            return Finding("ok", "credentials", "found, though they do not say whose they are")
        self._member = f"{'serviceAccount' if email.endswith('.gserviceaccount.com') else 'user'}:{email}"
        return Finding("ok", "credentials", f"{email}, in project {self._cloud.project}")

    def _apis(self) -> Iterator[Finding]:
        used = services(self._config)
        off = " ".join(f"{name}.googleapis.com" for name in used if not self._project.is_enabled(name))
        fix = [f"gcloud services enable {off} --project={self._cloud.project}"]
        if not off:
            yield Finding("ok", "APIs", ", ".join(used))
        elif self._config.manage.apis:
            yield Finding("warning", "APIs", "some are off. `pulumi up` enables them, or you can now:", fix)
        else:
            yield Finding("failed", "APIs", "some are off, and manage.apis is false.", fix)

    def _login(self) -> Iterator[Finding]:
        if self._config.network.os_login is None:
            self._os_login = self._networks.project_uses_os_login()
        if not self._os_login:
            yield Finding("ok", "OS Login", "off. If an organisation policy enforces it, set network.os_login")
        elif self._project.is_enabled("oslogin") or ("oslogin" in services(self._config) and self._config.manage.apis):
            yield Finding("ok", "OS Login", "on, so the stack's key goes into your profile")
        else:
            fix = f"gcloud services enable oslogin.googleapis.com --project={self._cloud.project}"
            yield Finding("failed", "OS Login", "it is on, but its API is off.", [fix])

    def _permissions(self) -> Iterator[Finding]:
        host = self._config.network.network_path(self._cloud.project).split("/")[1]
        backend = open_backend(self._config.tpu.create, self._cloud, owner="")
        needs = [
            (need, host if need.on_network else self._cloud.project)
            for need in user_needs(self._config, self._os_login, backend.permissions())
        ]
        asked = sorted({name for need, _ in needs for name in need.permissions})
        held = {project: self._project.held(project, asked) for project in {project for _, project in needs}}
        complete = True
        for need, project in needs:
            if missing := [name for name in need.permissions if name not in held[project]]:
                complete = False
                text = f"to {need.purpose} you lack {', '.join(missing)}."
                if need.narrower:
                    text += " A grant on the resource itself would not show here."
                text += f" Set {need.switch}, or have this run:" if need.switch else " Have this run:"
                fix = f"gcloud projects add-iam-policy-binding {project} --member={self._member} --role={need.role}"
                yield Finding("warning" if need.narrower else "failed", "permissions", text, [fix])
        if complete:
            yield Finding("ok", "permissions", f"all {len(asked)} that were asked for")

    def _network(self) -> Iterator[Finding]:
        config, network = self._config, self._config.network
        if config.manage.firewall and config.tpu.create != "existing":
            self._networks.planned = ssh_sources_to_add(network)
        faults, doubts = network_problems(
            self._networks, self._cloud.project, network, config.tpu.zone, config.tpu.tags
        )
        yield from (Finding("failed", "network", fault) for fault in faults)
        yield from (Finding("warning", "network", doubt) for doubt in doubts)
        if not faults:
            yield Finding("ok", "network", f"a rule admits SSH for {network.access} access")

    def _offers(self) -> Iterator[Finding]:
        tpu = self._config.tpu
        wanted = {
            "acceleratorTypes": (tpu.accelerator, "accelerator-types"),
            "runtimeVersions": (tpu.runtime_version, "versions"),
        }
        for zone in tpu.zone:
            lacking = [
                pair for collection, pair in wanted.items() if pair[0] not in self._tpus.offers(zone, collection)
            ]
            for name, group in lacking:
                fix = f"gcloud compute tpus tpu-vm {group} list --zone={zone} --project={self._cloud.project}"
                yield Finding(
                    "failed", "hardware", f"{zone} does not offer {name}. Change the zone, or pick from:", [fix]
                )
            if not lacking:
                yield Finding("ok", "hardware", f"{zone} offers {tpu.accelerator} and {tpu.runtime_version}")

    def _existing(self) -> Iterator[Finding]:
        zone, name = self._config.tpu.zone[0], self._config.tpu.name or ""
        node = self._tpus.node(zone, name)
        text = f"{name} in {zone} is {node.state if node else 'not there'}"
        if node and node.state == "READY":
            yield Finding("ok", "hardware", text)
        else:
            fix = f"gcloud compute tpus tpu-vm list --zone={zone} --project={self._cloud.project}"
            yield Finding("failed", "hardware", f"{text}. Set tpu.name to a ready one of:", [fix])
