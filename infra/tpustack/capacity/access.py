"""What SSH needs from the API: a way in, our key on the nodes, and the workers' addresses and host keys."""

from pydantic import BaseModel

from tpustack.capacity.health import Health
from tpustack.capacity.spec import USER_SCRIPT_MARK, SliceSpec
from tpustack.config.catalog import region_of
from tpustack.config.stack import NetworkConfig
from tpustack.core.errors import TpustackError
from tpustack.core.pod import PodInfo, WorkerInfo
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.http import Json
from tpustack.gcp.network import IAP_RANGE, NetworkApi, covers, network_path, subnetwork_path
from tpustack.gcp.tpu import Node, TpuApi

_OS_LOGIN_KEY_LIFETIME = 90 * 86400
_PRIVATE_RANGES = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")


class Marks(BaseModel):
    """The user's label keys and tags, so that one that they removed can be told from a stranger's."""

    labels: list[str] = []
    tags: list[str] = []


def network_problems(
    api: NetworkApi, project: str, network: NetworkConfig, zones: list[str], tags: list[str]
) -> tuple[list[str], list[str]]:
    """Reasons why the workers could not be used, and doubts, each with its fix."""
    faults: list[str] = []
    doubts: list[str] = []
    path, regions = network_path(network, project), sorted({region_of(zone) for zone in zones})
    rules = api.ssh_rules(path, tags)
    wide_open = "0.0.0.0/0" in rules.sources
    if not any(_may_admit_us(source, network.access) for source in rules.sources):
        source = IAP_RANGE if network.access == "iap" else "YOUR_ADDRESS"
        unsure = (
            rules.under_policy
            or (rules.admits_vms and network.access == "internal")
            or any(api.may_have_regional_policy(path, region) for region in regions)
        )
        (doubts if unsure else faults).append(
            f"No firewall rule lets SSH into network {network.network}. Set network.allowed_sources, or have this run: "
            f"gcloud compute firewall-rules create allow-ssh --project={network.project or project} "
            f"--network={network.network} --allow=tcp:22 --source-ranges={source}"
        )
    if wide_open and network.access == "external":
        doubts.append(f"A rule of network {network.network} opens SSH to the whole internet. Consider `access: iap`.")
    for region in regions if network.access != "external" else []:
        subnetwork = subnetwork_path(network, project, region)
        if not api.has_private_access(subnetwork):
            faults.append(
                "Workers with no public address need Private Google Access. Run: gcloud compute networks subnets "
                f"update {subnetwork.rpartition('/')[2]} --project={network.project or project} --region={region} "
                "--enable-private-ip-google-access"
            )
    return faults, doubts


def _may_admit_us(source: str, access: str) -> bool:
    if access == "iap":
        return covers(source, IAP_RANGE)
    closed = [IAP_RANGE, *_PRIVATE_RANGES] if access == "external" else [IAP_RANGE]
    return not any(covers(wide, source) for wide in closed)


def check_way_in(api: TpuApi, spec: SliceSpec) -> None:
    """Before queueing: hours of waiting should not end at a closed port."""
    networks = NetworkApi(api.cloud, api.progress)
    try:
        faults, doubts = network_problems(networks, api.cloud.project, spec.network, spec.tpu.zone, spec.tags())
    except ApiError as error:
        if error.kind not in (Kind.PERMISSION, Kind.API_DISABLED):
            raise
        faults, doubts = [], [f'Could not check that SSH can get in: "{error.words}"']
    for doubt in doubts:
        api.progress.warn(doubt)
    if faults:
        raise TpustackError("\n".join(faults))


def bring_up_to_date(api: TpuApi, spec: SliceSpec, node: Node, former: Marks) -> None:
    """Patch what can change on a live node, keeping whatever others have added."""
    for _ in api.progress.polls(api.cloud.timing.poll, api.cloud.timing.ssh):
        changes = _changes(spec, node, api.cloud.ssh_user, former)
        if not changes:
            return
        try:
            operation = api.patch(node, changes)
            for _ in api.progress.polls(api.cloud.timing.poll / 5, api.cloud.timing.ssh):
                if api.finished(operation):
                    return
        except ApiError as error:
            if error.kind is not Kind.CONFLICT:
                raise
        node = api.node(node.zone, node.name) or node
    raise TpustackError(f"Node {node.name} did not take its new labels or SSH key in time. Run `pulumi up` again.")


def _changes(spec: SliceSpec, node: Node, user: str, former: Marks) -> Json:
    changes: Json = {}
    keys = node.metadata.get("ssh-keys", "").splitlines()
    if spec.key_line(user) not in keys:
        changes["metadata"] = node.metadata | {"ssh-keys": "\n".join([*keys, spec.key_line(user)])}
    if spec.tpu.create == "queued":
        labels = {key: value for key, value in node.labels.items() if key not in former.labels} | spec.labels()
        if labels != node.labels:
            changes["labels"] = labels
        present = set(node.body.get("tags", []))
        if (tags := present - set(former.tags) | set(spec.tags())) != present:
            changes["tags"] = sorted(tags)
    return changes


def login_user(api: TpuApi, spec: SliceSpec, node: Node) -> str:
    networks = NetworkApi(api.cloud, api.progress)
    setting = node.metadata.get("enable-oslogin")
    if spec.network.os_login or (setting.lower() == "true" if setting else networks.project_uses_os_login()):
        return networks.import_login_key(spec.public_key, _OS_LOGIN_KEY_LIFETIME)
    return api.cloud.ssh_user


def addresses(endpoint: Json) -> tuple[str, str | None]:
    return endpoint["ipAddress"], endpoint.get("accessConfig", {}).get("externalIp")


def describe_pod(api: TpuApi, health: Health, access: str, user: str, accelerator: str) -> PodInfo:
    workers: list[WorkerInfo] = []
    for slice_index, node in enumerate(health.nodes):
        for endpoint, attributes in zip(node.endpoints, _attributes(api, node), strict=True):
            keys = {name[9:]: blob for name, blob in attributes.items() if name.startswith("hostkeys/")}
            vm = next((value for name, value in attributes.items() if name.endswith("/hostname")), "")
            workers.append(WorkerInfo(len(workers), slice_index, *addresses(endpoint), vm, keys))
    first = health.nodes[0]
    return PodInfo(
        project=api.cloud.project,
        zone=first.zone,
        accelerator=first.body.get("acceleratorType") or accelerator,
        nodes=[node.name for node in health.nodes],
        node_ids=health.node_ids,
        request=health.request.name if health.request else None,
        access=access,
        user=user,
        has_startup_script=USER_SCRIPT_MARK in first.metadata.get("startup-script", ""),
        workers=workers,
    )


def _attributes(api: TpuApi, node: Node) -> list[dict[str, str]]:
    """A worker publishes its host keys a moment after it boots."""
    words = "some workers have published none"
    for _ in api.progress.polls(api.cloud.timing.poll, api.cloud.timing.ssh):
        try:
            workers = api.guest_attributes(node)
        except ApiError as error:
            if error.kind is Kind.PASSING:
                raise
            workers, words = [], error.words
        keyed = [worker for worker in workers if any(name.startswith("hostkeys/") for name in worker)]
        if len(keyed) == len(node.endpoints):
            return workers
        api.progress.status(f"host keys of {len(keyed)} of {len(node.endpoints)} workers are known")
    raise TpustackError(
        f"The host keys of {node.name} cannot be read ({words}), and tpustack connects to no unverified host. Check "
        "the policy compute.disableGuestAttributesAccess. The TPU exists and bills; `pulumi destroy` frees it."
    )
