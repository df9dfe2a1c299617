"""What SSH needs from a Cloud TPU node: our key on it, and its workers' addresses and host keys."""

from tpustack.capacity.backend import Settings
from tpustack.core.errors import SliceLostError, TpustackError
from tpustack.core.pod import WorkerInfo
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.http import Json
from tpustack.gcp.tpu import Node, TpuApi


def lost_meanwhile() -> SliceLostError:
    return SliceLostError("The TPU was lost just after it was ready. Run `pulumi up` again.")


def os_login(node: Node) -> bool | None:
    setting = node.metadata.get("enable-oslogin")
    return setting.lower() == "true" if setting else None


def is_addressed(node: Node) -> bool:
    public = node.body.get("networkConfig", {}).get("enableExternalIps")
    return bool(node.endpoints) and all(
        endpoint.get("ipAddress") and (not public or endpoint.get("accessConfig", {}).get("externalIp"))
        for endpoint in node.endpoints
    )


def addresses(node: Node) -> list[tuple[str, str | None]]:
    """Return each worker's internal and external address."""
    return [(each["ipAddress"], each.get("accessConfig", {}).get("externalIp")) for each in node.endpoints]


def patch(api: TpuApi, node: Node, settings: Settings, with_marks: bool) -> None:
    """Add our SSH key and, `with_marks`, set our labels and tags. Whatever others have added is kept."""
    timing = api.cloud.timing
    for _ in api.progress.polls(timing.poll, timing.ssh):
        changes = _changes(node, settings, with_marks)
        if not changes:
            return
        try:
            name = api.patch(node, changes).name
            for _ in api.progress.polls(timing.poll / 5, timing.ssh):
                operation = api.operation(name)
                if operation.error:
                    raise operation.error
                if operation.done:
                    return
        except ApiError as error:
            if error.kind is not Kind.CONFLICT:
                raise
        node = api.node(node.zone, node.name) or node
    raise TpustackError(f"Node {node.name} did not take its new labels or SSH key in time. Run `pulumi up` again.")


def _changes(node: Node, settings: Settings, with_marks: bool) -> Json:
    changes: Json = {}
    keys = node.metadata.get("ssh-keys", "").splitlines()
    if settings.key_line not in keys:
        changes["metadata"] = node.metadata | {"ssh-keys": "\n".join([*keys, settings.key_line])}
    if with_marks:
        labels = {key: value for key, value in node.labels.items() if key not in settings.former_labels}
        if labels | dict(settings.labels) != node.labels:
            changes["labels"] = labels | dict(settings.labels)
        present = set(node.body.get("tags", []))
        if (tags := present - set(settings.former_tags) | set(settings.tags)) != present:
            changes["tags"] = sorted(tags)
    return changes


def workers(api: TpuApi, nodes: list[Node]) -> list[WorkerInfo]:
    found: list[WorkerInfo] = []
    for slice_index, node in enumerate(nodes):
        for (internal, external), attributes in zip(addresses(node), _attributes(api, node), strict=True):
            keys = {name.removeprefix("hostkeys/"): blob for name, blob in attributes.items() if _is_host_key(name)}
            vm = next((value for name, value in attributes.items() if name.endswith("/hostname")), "")
            found.append(WorkerInfo(len(found), slice_index, internal, external, vm, keys))
    return found


def _is_host_key(attribute: str) -> bool:
    return attribute.startswith("hostkeys/")


def _attributes(api: TpuApi, node: Node) -> list[dict[str, str]]:
    """Wait for each worker's guest attributes. It publishes its host keys a moment after it boots."""
    words = "some workers have published none"
    for _ in api.progress.polls(api.cloud.timing.poll, api.cloud.timing.ssh):
        try:
            published = api.guest_attributes(node)
        except ApiError as error:
            if error.kind is Kind.TRANSIENT:
                raise
            published, words = [], error.words
        keyed = [worker for worker in published if any(map(_is_host_key, worker))]
        if len(keyed) == len(node.endpoints):
            return published
        current = api.node(node.zone, node.name)
        if not current or current.id != node.id:
            raise lost_meanwhile()
        api.progress.status(f"host keys of {len(keyed)} of {len(node.endpoints)} workers are known")
    raise TpustackError(
        f"The host keys of {node.name} cannot be read ({words}), and tpustack connects to no unverified host. Check "
        "the policy compute.disableGuestAttributesAccess. The TPU exists and bills; `pulumi destroy` frees it."
    )
