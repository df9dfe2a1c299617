"""Stands in for the gcp plugin, for the types that tpustack declares. It checks far less than the real one."""

from functools import cache
from typing import Any, ClassVar

from tpustack.capacity.cloud_tpu import open_backend
from tpustack.capacity.sweep import remove
from tpustack.config.stack_file import REHEARSAL_PROJECT
from tpustack.core.errors import TpustackError
from tpustack.gcp.context import Cloud
from tpustack.gcp.http import Service
from tpustack.gcp.tpu import TpuApi
from tpustack.provider.lifecycle import Change, Lifecycle, Properties
from tpustack.provider.server import serve
from tpustack.rehearsal.client import PLUGIN_VERSION, Rehearsal

# For each type: the inputs that make its id, and the others whose change replaces it.
_KEYS = {
    "gcp:projects/service:Service": ("service", ""),
    "gcp:serviceaccount/account:Account": ("accountId", ""),
    "gcp:projects/iAMCustomRole:IAMCustomRole": ("roleId", ""),
    "gcp:projects/iAMMember:IAMMember": ("project role member", ""),
    "gcp:storage/bucket:Bucket": ("name", "location"),
    "gcp:storage/bucketIAMMember:BucketIAMMember": ("bucket role member", ""),
    "gcp:artifactregistry/repository:Repository": ("location repositoryId", "format"),
    "gcp:artifactregistry/repositoryIamMember:RepositoryIamMember": ("location repository role member", ""),
    "gcp:compute/firewall:Firewall": ("name", "direction project"),
    "gcp:compute/router:Router": ("region name", "network project"),
    "gcp:compute/routerNat:RouterNat": ("region router name", "project"),
}
_NODE_UPDATES = ("labels", "metadata", "tags")


class Recorded(Lifecycle):
    """A resource that is only written down. The rehearsal reads buckets, grants and rules from these records."""

    token: ClassVar[str]

    def _cloud(self) -> Cloud:
        return self.connect("local", REHEARSAL_PROJECT, None)

    def _service(self) -> Service:
        return Service(self._cloud(), "tpu", self.progress)

    def _path(self, identity: str) -> str:
        return f"rehearsal/resources/{self.token.rpartition(':')[2]}/{identity}"

    def _replaces(self, key: str) -> bool:
        return key in " ".join(_KEYS[self.token]).split()

    def identify(self, state: Properties) -> str:
        return "/".join(state[key] for key in _KEYS[self.token][0].split())

    def diff(self, state: Properties, inputs: Properties) -> Change:
        changed = [
            key for key in sorted((state.keys() | inputs.keys()) - {"email"}) if state.get(key) != inputs.get(key)
        ]
        replacing = [key for key in changed if self._replaces(key)]
        return Change(replacing or changed, bool(replacing))

    def preview(self, state: Properties | None, inputs: Properties) -> Properties:
        return inputs

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        if "accountId" in inputs:
            inputs = inputs | {"email": f"{inputs['accountId']}@{REHEARSAL_PROJECT}.iam.gserviceaccount.com"}
        self._service().call(
            "PUT" if state else "POST", self._path(self.identify(inputs)), {"type": self.token, "properties": inputs}
        )
        return inputs

    def read(self, identity: str, state: Properties, inputs: Properties) -> Properties | None:
        found = self._service().find(self._path(identity))
        return found and found["properties"]

    def inputs_after_read(self, state: Properties, inputs: Properties) -> Properties:
        """As the real plugin does, which is what lets `ignore_changes` absorb drift."""
        return {key: value for key, value in state.items() if key != "email"}

    def delete(self, state: Properties, inputs: Properties) -> None:
        if self.read(self.identify(state), state, inputs):
            self._service().call("DELETE", self._path(self.identify(state)))


class DirectNode(Recorded):
    """gcp.tpu.V2Vm, through the TPU API. Like the real one, it keeps no partial state."""

    def _replaces(self, key: str) -> bool:
        return key not in _NODE_UPDATES

    def identify(self, state: Properties) -> str:
        return f"projects/{REHEARSAL_PROJECT}/locations/{state['zone']}/nodes/{state['name']}"

    def apply(self, state: Properties | None, inputs: Properties) -> Properties:
        api, path = TpuApi(self._cloud(), self.progress), f"v2alpha1/{self.identify(inputs)}"
        if state:
            changes = {key: inputs[key] for key in _NODE_UPDATES if state[key] != inputs[key]}
            operation = self._service().call("PATCH", path, changes, updateMask=",".join(changes))
        else:
            body = {key: value for key, value in inputs.items() if key not in ("name", "zone")}
            operation = self._service().call("POST", path.rpartition("/")[0], body, nodeId=inputs["name"])
        for _ in self.progress.polls(api.cloud.timing.poll, api.cloud.timing.provisioning):
            progress = api.operation(operation["name"])
            if progress.error:
                raise progress.error
            if progress.done:
                return inputs
        raise TpustackError("timeout while waiting for the operation")

    def read(self, identity: str, state: Properties, inputs: Properties) -> Properties | None:
        node = TpuApi(self._cloud(), self.progress).node(state["zone"], state["name"])
        return state | {"metadata": node.metadata} if node else None

    def delete(self, state: Properties, inputs: Properties) -> None:
        backend = open_backend("direct", self._cloud(), "", self.progress)
        for holding in backend.list_all(state["zone"]):
            if holding.name == state["name"]:
                remove(backend, holding)


def _refuse_real_projects(settings: dict[str, Any]) -> None:
    if settings.get("project") != REHEARSAL_PROJECT:
        raise TpustackError(f"This is the rehearsal's stand-in for gcp. It refuses project {settings.get('project')}.")


TYPES: dict[str, type[Lifecycle]] = {token: type("Type", (Recorded,), {"token": token}) for token in _KEYS}
TYPES["gcp:tpu/v2Vm:V2Vm"] = DirectNode


def main() -> None:
    cloud = cache(lambda: Rehearsal.join().cloud(REHEARSAL_PROJECT))
    serve(TYPES, PLUGIN_VERSION, lambda *_: cloud(), _refuse_real_projects)


if __name__ == "__main__":
    main()
