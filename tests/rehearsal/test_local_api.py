"""Google's own clients work against the rehearsal, and it refuses what it should."""

import json
import os
import subprocess
import sys

import pytest
import requests

from support.gcloud import Gcloud
from support.waiting import until
from tpustack.gcp.tpu import TpuApi

ZONE = "us-central2-b"
PARENT = f"projects/rehearsal/locations/{ZONE}"
NODE = {
    "acceleratorType": "v4-16",
    "runtimeVersion": "tpu-ubuntu2204-base",
    "networkConfig": {"enableExternalIps": True},
}


def send(cloud, method, path, body=None, headers=None):
    with requests.Session() as session:
        session.trust_env = False
        headers = cloud.cloud("rehearsal").tokens.headers() if headers is None else headers
        return session.request(method, f"{cloud.url}/{path}", json=body, headers=headers, timeout=30)


def test_gcloud_describes_lists_logs_in_and_deletes(cloud, tmp_path):
    gcloud, api = Gcloud(cloud, tmp_path), TpuApi(cloud.cloud("rehearsal"))
    send(cloud, "POST", f"v2/{PARENT}/nodes?nodeId=mine", NODE).raise_for_status()
    until(lambda: api.node(ZONE, "mine").state == "READY")

    def tpu_vm(*arguments):
        return gcloud("compute", "tpus", "tpu-vm", *arguments, f"--zone={ZONE}")

    described = json.loads(tpu_vm("describe", "mine", "--format=json"))
    assert (described["state"], len(described["networkEndpoints"])) == ("READY", 2)
    assert tpu_vm("list", "--format=value(name,acceleratorType)").split() == ["mine", "v4-16"]
    homes = tpu_vm("ssh", "mine", "--worker=all", "--command=echo $HOME", *gcloud.ssh_flags).split()
    assert sorted(homes) == sorted(worker["home"] for worker in cloud.control("state")["workers"])
    tpu_vm("delete", "mine")
    assert api.nodes(ZONE) == []


# In a process of its own: its protobuf modules and Pulumi's both define google.rpc.Status.
PYTHON_CLIENT = """
import sys
from google.api_core.exceptions import NotFound
from google.cloud import tpu_v2
from google.oauth2.credentials import Credentials

url, parent, token = sys.stdin.read().split()
client = tpu_v2.TpuClient(credentials=Credentials(token), transport="rest", client_options={"api_endpoint": url})
node = tpu_v2.Node(runtime_version="tpu-ubuntu2204-base", accelerator_config={"type_": "V4", "topology": "2x2x1"})
made = client.create_node(parent=parent, node_id="mine", node=node).result(60)
print(made.state.name, made.accelerator_type, [len(one.network_endpoints) for one in client.list_nodes(parent=parent)])
client.delete_node(name=made.name).result(60)
try:
    client.get_node(name=made.name)
except NotFound:
    print("gone")
"""


def test_googles_python_client_creates_reads_and_deletes(cloud):
    token = cloud.cloud("rehearsal").tokens.headers()["authorization"].removeprefix("Bearer ")
    printed = subprocess.check_output(
        [sys.executable, "-c", PYTHON_CLIENT],
        input=f"{cloud.url} {PARENT} {token}",
        env=os.environ | {"no_proxy": "127.0.0.1"},
        text=True,
    )
    assert printed == "READY v4-8 [1]\ngone\n"
    cloud.control("journal", clear=True)  # it sends enums as numbers, which the discovery documents do not allow for


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}])
def test_a_missing_or_wrong_token_is_refused(cloud, headers):
    assert send(cloud, "POST", f"v2/{PARENT}/nodes?nodeId=mine", NODE, headers).status_code == 401
    assert cloud.control("state")["nodes"] == []


@pytest.mark.parametrize(
    ("method", "path", "body", "words"),
    [
        ("POST", f"v2/{PARENT}/nodes/mine:stop", {}, "does not model POST"),
        ("GET", f"v2alpha1/{PARENT}/reservations", None, "does not model GET"),
        ("POST", f"v2alpha1/{PARENT}/nodes?nodeId=a", NODE | {"autocheckpointEnabled": True}, "autocheckpointEnabled"),
        ("POST", f"v2/{PARENT}/queuedResources?queuedResourceId=a", {"runDuration": {}}, "runDuration"),
        ("POST", f"v2/{PARENT}/nodes?nodeId=a", NODE | {"acceleratorType": "v4-9"}, "was not found in zone"),
    ],
)
def test_what_is_not_modelled_is_refused_and_never_as_not_found(cloud, method, path, body, words):
    reply = send(cloud, method, path, body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]
    cloud.control("journal", clear=True)  # some are wrong on purpose
