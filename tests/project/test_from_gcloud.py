"""`init --from-gcloud`: what a pasted command becomes."""

import runpy
import subprocess
import time
import tracemalloc

import pytest
from hypothesis import given, strategies

from support.gcloud import Gcloud, sdk_folder
from tpustack.capacity.cloud_tpu_bodies import request_body
from tpustack.capacity.spec import Policy, SliceSpec
from tpustack.config.stack_file import read_stack, stack_path
from tpustack.core.errors import ConfigError
from tpustack.gcp.tpu import TpuApi
from tpustack.project.gcloud import FLAGS_WITH_VALUE, INSTANCE_FLAGS, SWITCHES, translate
from tpustack.project.shell_words import MAX_CHARACTERS, read_script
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
    (command,) = read_script(text).commands
    assert [word.text for word in command] == words


@pytest.mark.parametrize(
    "text",
    [
        'A=--x; A+=" --y"; show $A "$A"',
        'A=0; declare -r A=1 B="$A 2"; show $B ${B}3 ${1:-first} ${A:?needed}',
        ': "${A:=default}"; show $A',
        "A=1; unset A; show x$A ${A:-gone}",
        'A=; show "${A-kept}" "${A:-replaced}" $A',
        "show a 2>&1 b </dev/null c <<<text",
        'show \'it\'\\\'\'s\' "a \\"b\\" \\c" a\\ b "<tag>"',
        "cat >/dev/null <<-'END'\n---\ndon't\n\tEND\nshow after",
    ],
)
def test_bash_reads_the_same_words(text):
    printed = subprocess.check_output(["bash", "-c", f"show() {{ printf '%s\\0' \"$@\"; }}\n{text}"], text=True)
    assert [word.text for word in read_script(text).commands[-1][1:]] == printed.split("\0")[:-1]


@pytest.mark.parametrize(
    "text",
    [
        "until CREATE --spot; do : ; done",
        "while ! CREATE --spot 2>&1 | tee -a log; do echo 'retrying...'; sleep $((RANDOM % 60)); done",
        "while true\ndo\n  CREATE --spot && break\n  sleep 30\ndone",
        "for i in {1..100}; do CREATE --spot && break; done",
        "for ((i=0; i<5; i++)); do CREATE --spot; done",
        "CREATE --spot && gcloud compute tpus tpu-vm ssh mine --worker=all --command='pip install \"jax[tpu]\"'",
        "CREATE --spot\ngcloud compute tpus tpu-vm ssh mine --command 'gcloud compute tpus tpu-vm create other'",
        "yes | gcloud compute tpus tpu-vm delete mine --zone $UNSET || true\nCREATE --spot || CREATE --spot",
        "gcloud compute tpus tpu-vm create --help\nCREATE --spot",
        "#!/bin/bash\nset -euo pipefail\n# don't forget\ncreate() {\n  CREATE --spot\n}\ncreate",
        'if ! out=$(CREATE --spot 2>&1); then echo "$out" >&2; exit 1; fi',
        'echo CREATE; case "$1" in\n up) CREATE --spot ;;\n *) exit 1 ;;\nesac',
        "nohup timeout 600 /opt/sdk/bin/CREATE --spot &>log &",
        "export A=--spot && export B=1 && CREATE $A",
        'FLAGS=--async\nFLAGS+=" --spot"\nCREATE $FLAGS',
        'if true; then A=--spot; CREATE "$A"; fi',
        'COMMAND="CREATE --spot"; eval "$COMMAND"',
        "watch -n 60 'CREATE --spot'",
        'nohup bash -c "until CREATE --spot; do sleep 1; done" &',
        "```bash\nCREATE \\\n  --spot\n```",
        "!CREATE --spot",
        "(venv) me@laptop:~$ CREATE \\\n> --spot",
        "CREATE\\  \n  --spot",
        "CREATE \\\n  # --reserved \\\n  --spot  # cheap",
        "CREATE ^\r\n  --spot",
        "CREATE `\n  --spot",
        "CREATE\xa0--spot",
    ],
)
def test_the_one_create_is_found_in_what_people_paste(text):
    assert translate(text.replace("CREATE", VM)) == translate(f"{VM} --spot")


def test_the_zone_and_project_come_from_gclouds_settings_in_the_script(monkeypatch):
    monkeypatch.delenv("CLOUDSDK_COMPUTE_ZONE", raising=False)
    create = "gcloud compute tpus tpu-vm create mine"
    settings = "gcloud config set project lab\ngcloud config set compute/zone us-central1-b -q"
    for text, expected in {
        f"{settings}\n{create}\ngcloud config set project later": ("lab", "us-central1-b"),
        f"{settings}\nCLOUDSDK_COMPUTE_ZONE=us-central1-c {create} --project=own": ("own", "us-central1-c"),
    }.items():
        config = translate(text).config
        assert (config["gcp:project"], config["tpustack:tpu"]["zone"]) == expected


def test_a_loop_gives_its_first_value_and_says_so():
    result = translate(
        "for i in {1..8}; do for z in a b; do gcloud compute tpus tpu-vm create t$i --zone $z; done; done"
    )
    assert result.config["tpustack:tpu"].items() >= {"name": "t1", "zone": "a"}.items()
    assert result.notes[:2] == [
        "Of the loop over i, only the first value was taken: 1.",
        "Of the loop over z, only the first value was taken: a.",
    ]


def test_a_value_that_a_sourced_file_could_change_is_doubted():
    doubt = "env.sh was not read. Check that it sets no variable of the command."
    assert doubt in translate(f"source env.sh; {VM} ${{MODE:---spot}}").notes
    assert doubt in translate(f"MODE=--spot; . env.sh; {VM} $MODE").notes
    assert doubt not in translate(f". env.sh; MODE=--spot; {VM} $MODE").notes


def test_every_flag_of_the_installed_gcloud_is_known_with_its_kind():
    tree = runpy.run_path(str(sdk_folder() / "data/cli/gcloud_completions.py"))["STATIC_COMPLETION_CLI_TREE"]
    flags = dict(tree["flags"])
    for track in filter(None, (tree, tree["commands"].get("alpha"))):
        for group in ("tpu-vm", "queued-resources"):
            flags |= track["commands"]["compute"]["commands"]["tpus"]["commands"][group]["commands"]["create"]["flags"]
    flags["--version"] = "value"  # the table has only the global switch of that name
    assert {"--spot", "--node-count"} <= flags.keys()
    ours = dict.fromkeys(SWITCHES.split(), True) | dict.fromkeys(FLAGS_WITH_VALUE.split(), False)
    assert {flag: kind for flag, kind in flags.items() if ours.get(flag[2:]) != (kind == "bool")} == {}


@pytest.mark.parametrize(
    "text",
    [
        "x" * (MAX_CHARACTERS + 1),
        "$(" * 5000,
        "(" * 5000,
        "A=xx;" + "A=$A$A;" * 100,
        f"A='{'a ' * 20_000}'; show {'$A ' * 20_000}",
    ],
    ids=["long", "substitutions", "subshells", "doubling", "many-words"],
)
def test_text_past_a_limit_is_refused_in_two_seconds_and_200_mb(text):
    start = time.process_time()
    with pytest.raises(ConfigError, match="past the limit of"):
        translate(text)
    assert time.process_time() - start < 2
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError):
            translate(text)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


PIECES = [*" \n\\'\"`$(){}<>;&|#=-", "$(", "${", "<<E", "A=", "$A", "for A in ", "if ", "fi", "eval ", " --zone", VM]


@given(strategies.lists(strategies.sampled_from(PIECES), max_size=20))
def test_any_text_is_translated_or_refused(pieces):
    try:
        assert translate("".join(pieces)).config["tpustack:tpu"]["zone"]
    except ConfigError as error:
        assert 0 < len(str(error)) < 500


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{VM} --project=$ABSENT", "export ABSENT=VALUE"),
        (f'{VM} --project="$(gcloud config get project)"', "only a shell can work out"),
        (f"{VM} --description 'open", "never closed"),
        (f"{VM} && {VM} --spot", "Expected one .* found 2"),
        (f"{QUEUED} --best-effortt", r"no flag --best-effortt\. Did you mean --best-effort\?"),
        (f"{VM} -spot", r"no flag -spot\. Did you mean --spot\?"),
        (f"{VM} --spot=no", "--spot takes no value"),
        (f"{VM} --labels --spot", "--labels has no value"),
        (f"T=; {VM} --accelerator-type=$T", "--accelerator-type is empty"),
        (f"{VM} \u2013spot", "Expected one NAME"),
        (f"{VM}\n  \u2014spot", "Expected one NAME"),
        (f"{VM}\n  --Spot", "no flag --Spot"),
        (f"{VM} --description=caf\udce9", "not UTF-8"),
        (f"{VM} --project=<YOUR PROJECT> --spot", "placeholder <YOUR PROJECT>"),
        (f"{VM} --metadata-from-file startup-script=<(echo) --spot", "only a shell can work out"),
        (f"{VM} (optional) --spot", "only a shell can work out"),
        (f"{VM} --metadata startup-script=$'a\\nb'", "only a shell can work out"),
        (f'A=(--spot --async); {VM} "${{A[@]}}"', "only a shell can work out"),
        (f"A=(--spot); {VM} $A", "the array A"),
        (f"if x; then A=--spot; else A=; fi; {VM} $A", "under a condition"),
        (f'A=; [ -n "$1" ] && A=--spot; {VM} $A', "under a condition"),
        (f"{VM} --type=v4 --topology=2x{'9' * 5000}", "--topology"),
        ("gcloud compute instances create mine", "Expected one"),
        ("gcloud compute tpus tpu-vm create mine", "--zone=ZONE"),
        (f"{VM} --type=v4", "--topology"),
        (f"{VM} --metadata-from-file startup-script=absent.sh", "absent.sh: No such file"),
    ],
    ids=lambda text: ascii(text[-30:]),
)
def test_what_cannot_be_read_names_the_cause(command, words):
    with pytest.raises(ConfigError, match=words):
        translate(command)


def test_every_flag_that_is_left_behind_is_named_without_its_value():
    flags = "--scopes a,b --async -q --shielded-secure-boot --metadata=token=hush,enable-oslogin=TRUE --queue-count 3"
    result = translate(f"{QUEUED} {flags} --max-run-duration=1h --boot-disk=confidential-compute=true,kms-key=k")
    assert sorted(result.dropped) == [
        "--boot-disk confidential-compute",
        "--max-run-duration",
        "--metadata token",
        "--queue-count",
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
        (VM.replace("mine", "7b-run"), {"name": "tpu-7b-run"}),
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


INSTANCE = "gcloud compute instances create mine --zone=us-east5-a --machine-type"


def test_every_flag_of_instances_create_is_known_with_its_kind():
    tree = runpy.run_path(str(sdk_folder() / "data/cli/gcloud_completions.py"))["STATIC_COMPLETION_CLI_TREE"]
    switches, with_value = (text.split() for text in INSTANCE_FLAGS)
    for track in filter(None, (tree, tree["commands"].get("alpha"), tree["commands"].get("beta"))):
        for flag, kind in track["commands"]["compute"]["commands"]["instances"]["commands"]["create"]["flags"].items():
            assert {flag[2:], flag.removeprefix("--no-")} & set(switches if kind == "bool" else with_value), flag


@pytest.mark.parametrize(
    ("rest", "tpu", "dropped"),
    [
        ("=ct6e-standard-8t --threads-per-core=1", {"accelerator": "v6e-8", "api": "compute"}, []),
        (
            " tpu7x-standard-4t --provisioning-model=FLEX_START --max-run-duration=1d --request-valid-for-duration=2h",
            {"accelerator": "tpu7x-8", "capacity": "flex-start", "run_limit": "1d", "queue_limit": "2h"},
            [],
        ),
        (
            "=ct5p-hightpu-4t --reservation-affinity=specific --reservation=ours --deletion-protection",
            {"accelerator": "v5p-8", "api": "compute", "capacity": "reserved", "reservation": "ours"},
            ["--deletion-protection"],
        ),
        (
            "=tpu7x-standard-4t --create-disk=boot=yes,size=1TB,image=projects/p/global/images/i --disk=name=d,mode=ro",
            {
                "accelerator": "tpu7x-8",
                "boot_disk": {"size_gb": 1024, "image": "projects/p/global/images/i"},
                "data_disks": [{"disk": "d", "mode": "read-only"}],
            },
            [],
        ),
    ],
)
def test_a_vm_with_a_tpus_machine_type(rest, tpu, dropped, tmp_path):
    translation = translate(f"gcloud compute instances create bastion --machine-type=e2-small\n{INSTANCE}{rest}")
    assert translation.config["tpustack:tpu"] == {"name": "mine", "zone": "us-east5-a"} | tpu
    assert (translation.dropped, stack_of(INSTANCE + rest, tmp_path).config.tpu.chosen_api) == (dropped, "compute")


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("=n2-standard-4", "with a TPU's machine type"),
        ("=ct5lp-hightpu-4t", "not a TPU that Compute Engine sells"),
        ("=ct6e-standard-4t --image-family=mine", "Add --image-project"),
        ("=ct6e-standard-4t --boot-disk-size=big", "not a size"),
        ("=ct6e-standard-4t --subnett=a", "Did you mean --subnet"),
    ],
)
def test_a_vm_that_cannot_become_a_stack(rest, words):
    with pytest.raises(ConfigError, match=words):
        translate(INSTANCE + rest)
