"""`init --from-gcloud`: what a pasted command becomes."""

import pytest

from support.gcloud import Gcloud
from tpustack.capacity.spec import Policy, SliceSpec, request_body
from tpustack.config.stack_file import read_stack, stack_path
from tpustack.core.errors import ConfigError
from tpustack.gcp.tpu import TpuApi
from tpustack.project.gcloud import translate
from tpustack.project.shell_words import command_words
from tpustack.project.stack_text import stack_text

VM = "gcloud compute tpus tpu-vm create mine --zone=us-central2-b --accelerator-type=v4-8 --version=tpu-ubuntu2204-base"
QUEUED = "gcloud alpha compute tpus queued-resources create q --zone us-east5-a --accelerator-type v5p-8 --node-id mine"
ACCOUNT = "--service-account=me@rehearsal.iam.gserviceaccount.com"


def stack_of(command, root):
    stack_path(root, "dev").parent.mkdir(exist_ok=True)
    stack_path(root, "dev").write_text(stack_text(translate(command).config))
    return read_stack(root, "dev")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("$ a \\\n  --b \\\r\n  c", ["a", "--b", "c"]),
        ("a \\  \n --b \\ --c \\--d", ["a", "--b", "--c", "--d"]),
        ("""a $ONE ${ONE}x "$TWO" $TWO '$ONE' "\\$ONE" ''""", ["a", "1", "1x", "p q", "p", "q", "$ONE", "$ONE", ""]),
        ("# set up\nexport N=x-$ONE; M=${ABSENT:-y}\na --n=$N $M b#c # done", ["a", "--n=x-1", "y", "b#c"]),
    ],
)
def test_words_are_split_as_the_shell_would(text, words, monkeypatch):
    monkeypatch.setenv("ONE", "1")
    monkeypatch.setenv("TWO", "p q")
    assert command_words(text) == words


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{VM} --project=$ABSENT", "export ABSENT=VALUE"),
        (f'{VM} --project="$(gcloud config get project)"', "only a shell can work out"),
        (f"{VM} --description 'open", "never closed"),
        (f"{VM} && gcloud compute tpus tpu-vm ssh mine", "Expected one"),
        ("gcloud compute instances create mine", "Expected one"),
        ("gcloud compute tpus tpu-vm create mine", "--zone=ZONE"),
        (f"{VM} --type=v4", "--topology"),
        (f"{VM} --metadata-from-file startup-script=absent.sh", "absent.sh: No such file"),
    ],
)
def test_what_cannot_be_read_names_the_cause(command, words):
    with pytest.raises(ConfigError, match=words):
        translate(command)


def test_every_flag_that_is_left_behind_is_named_without_its_value():
    flags = "--scopes a,b --async -q --shielded-secure-boot --metadata=token=hush,enable-oslogin=TRUE --new-flag 3"
    result = translate(f"{QUEUED} {flags} --max-run-duration=1h --boot-disk=confidential-compute=true,kms-key=k")
    assert sorted(result.dropped) == [
        "--boot-disk confidential-compute",
        "--max-run-duration",
        "--metadata token",
        "--new-flag",
        "--scopes",
        "--shielded-secure-boot",
    ]
    assert result.config["tpustack:network"] == {"os_login": True}


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (VM, {"create": "direct", "capacity": "on-demand", "name": "mine"}),
        (f"{VM} --preemptible", {"create": "queued", "capacity": "spot"}),
        (f"{VM} --spot --no-spot --reserved", {"create": "direct", "capacity": "reserved"}),
        (f"{VM} --labels=^:^a=1e4:b=on", {"labels": {"a": "1e4", "b": "on"}}),
        (f"{QUEUED} --best-effort --valid-until-duration P1DT2H", {"capacity": "spot", "queue_limit": 26 * 3600}),
        (f"{QUEUED} --reservation-host-folder=7", {"reservation": "folders/7/locations/us-east5-a/reservations/-"}),
        ("gcloud compute tpus tpu-vm create projects/p/locations/us-central1-b/nodes/My_TPU", {"name": "my-tpu"}),
    ],
)
def test_flags_become_keys(command, keys, tmp_path):
    tpu = stack_of(command, tmp_path).config.tpu
    assert {key: getattr(tpu, key) for key in keys} == keys


def essentials(call):
    """What a create call asks for, apart from how it is spelt and from what tpustack adds to find its own."""
    request = call["body"] if "tpu" in call["body"] else {"tpu": {"nodeSpec": [{"node": call["body"]}]}}
    (spec,) = request["tpu"]["nodeSpec"]
    node, network = dict(spec["node"]), spec["node"]["networkConfig"]
    scheduling = node.pop("schedulingConfig", {})
    node |= {
        "labels": {key: value for key, value in node.get("labels", {}).items() if not key.startswith("tpustack-")},
        "tags": [tag for tag in node.get("tags", []) if not tag.startswith("tpustack-")],
        "metadata": {key: value for key, value in node.get("metadata", {}).items() if key != "ssh-keys"},
        "networkConfig": [network.get(key, "default").rpartition("/")[2] for key in ("network", "subnetwork")],
        "dataDisks": [{"mode": "READ_WRITE"} | disk for disk in node.get("dataDisks", [])],
        "public": network["enableExternalIps"],
        "shieldedInstanceConfig": node.get("shieldedInstanceConfig", {}).get("enableSecureBoot"),
        "zone": call["call"].split("/")[5],
        "slices": (spec.get("multiNodeParams") or spec.get("multisliceParams", {})).get("nodeCount"),
        "spot": "spot" in request or scheduling.get("spot"),
        "reserved": request.get("guaranteed", {}).get("reserved") or scheduling.get("reserved"),
        "flex-start": request.get("provisioningModel") == "FLEX_START",
        **{key: request.get(key) for key in ("runDuration", "reservationName")},
    }
    return {key: value for key, value in node.items() if value}


def creations(cloud):
    calls = cloud.control("journal", clear=True)
    return [call for call in calls if call["call"].startswith("POST") and call["call"].endswith(("nodes", "Resources"))]


def test_gcloud_and_the_whole_program_ask_for_the_same_direct_node(driver, project, tmp_path):
    command = f"""{VM} --reserved --labels team=vision,run=7 --tags=a,b {ACCOUNT} \\
        --data-disk source=projects/rehearsal/zones/us-central2-b/disks/data --metadata enable-oslogin=FALSE --async"""
    Gcloud(driver.cloud, tmp_path / "gcloud").shell(command)
    project.configure(
        workload=None, **{key.partition(":")[2]: value for key, value in translate(command).config.items()}
    )
    driver.up()
    theirs, ours = creations(driver.cloud)
    assert essentials(ours) == essentials(theirs)
    assert ours["query"]["nodeId"].startswith("mine-")


@pytest.mark.parametrize(
    "command",
    [
        "gcloud compute tpus tpu-vm create mine --zone $ZONE --type=v4 --topology=2x2x2 --version tpu-ubuntu2204-base "
        "--spot --internal-ips --network lab --subnetwork=tpus",
        "gcloud compute tpus queued-resources create q --zone=${ZONE} --accelerator-type=V4-8 --node-count 2 --spot "
        f"--runtime-version=tpu-ubuntu2204-base {ACCOUNT}",
        f"{QUEUED} --runtime-version v2-alpha-tpuv5 --provisioning-model=flex-start --max-run-duration=1d",
        f"{QUEUED} --runtime-version v2-alpha-tpuv5 --reserved --reservation=ours",
    ],
    ids=["private-spot", "multislice", "flex-start", "reservation"],
)
def test_gcloud_and_the_stack_ask_the_queue_for_the_same_node(command, cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("ZONE", "us-central2-b")
    cloud.control("faults", hold=["WAITING_FOR_RESOURCES", "PROVISIONING"])
    Gcloud(cloud, tmp_path / "gcloud").shell(f"{command} --async", ZONE="us-central2-b")
    config = stack_of(command, tmp_path).config
    identity = {"stack": "dev", "owner": "abcdef", "creator": "me", "public_key": "key"}
    spec = SliceSpec(
        **identity, tpu=config.tpu, network=config.network, service_account=config.tpu.service_account, policy=Policy()
    )
    api, zone = TpuApi(cloud.cloud("rehearsal")), config.tpu.zone[0]
    api.create_request(zone, spec.name, request_body(spec, api.cloud, zone))
    theirs, ours = creations(cloud)
    assert essentials(ours) == essentials(theirs)
