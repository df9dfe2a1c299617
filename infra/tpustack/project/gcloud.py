"""Turns a gcloud command that creates a TPU into a stack's keys, and says what is left behind."""

import itertools
import math
import os
import re
from typing import Any

from tpustack.config import catalog
from tpustack.config.names import slug
from tpustack.core.errors import ConfigError
from tpustack.project import gcloud_instance
from tpustack.project.gcloud_flags import (
    Flags,
    Translation,
    network_keys,
    read_duration,
    read_metadata,
    split_list,
    split_pairs,
    without_empty,
)
from tpustack.project.shell_words import Script, Word, read_script

_COMMAND = re.compile(r"gcloud (?:alpha |beta )?compute (tpus tpu-vm|tpus queued-resources|instances) create (\S+)")
_GLOBAL_SWITCHES = "async quiet log-http user-output-enabled help"
_GLOBAL_FLAGS = (
    "access-token-file account authority-selector authorization-token-file billing-project configuration "
    "credential-file-override flags-file flatten format http-timeout impersonate-service-account project trace-token "
    "verbosity"
)
# Every flag of `tpu-vm create` and `queued-resources create` in gcloud 528 and 588, on any track.
SWITCHES = (
    "spot preemptible reserved best-effort guaranteed internal-ips shielded-secure-boot autocheckpoint-enabled "
    + _GLOBAL_SWITCHES
)
FLAGS_WITH_VALUE = (
    "accelerator-type boot-disk data-disk description image labels max-run-duration metadata metadata-from-file "
    "min-duration network network-config node-count node-id node-prefix provisioning-model queue-count range "
    "reservation reservation-host-folder reservation-host-organization reservation-host-project runtime-version "
    "scopes service-account subnetwork tags topology type valid-after-duration valid-after-time valid-until-duration "
    "valid-until-time version workload-type zone " + _GLOBAL_FLAGS
)
INSTANCE_FLAGS = (
    f"{gcloud_instance.SWITCHES} {_GLOBAL_SWITCHES}",
    f"{gcloud_instance.FLAGS_WITH_VALUE} {_GLOBAL_FLAGS}",
)
# For a flag that the command leaves out: the property that gcloud then uses.
_PROPERTIES = {"project": "core/project", "zone": "compute/zone"}
_RUNS_TEXT = ("bash", "sh", "zsh", "eval", "watch")
# The flag that each key comes from, where the two are not spelt alike.
_FLAG_OF_KEY = {
    "tpu.accelerator": "--accelerator-type",
    "tpu.capacity": "--provisioning-model",
    "tpu.name": "NAME",
    "tpu.runtime": "--version or --runtime-version",
    "tpu.slices": "--node-count",
    "tpu.queue_limit": "--valid-until-duration",
    "tpu.run_limit": "--max-run-duration",
    "tpu.data_disks": "--data-disk",
    "tpu.startup_script": "--metadata",
}
# These shape gcloud's own behaviour, or ask for what is the default anyway.
_IMMATERIAL = ("async", "quiet", "log-http", "user-output-enabled", "format", "verbosity", "http-timeout", "guaranteed")


def flag_of(key: str) -> str:
    """Return the flag that a stack key, such as tpu.zone, is made from."""
    return _FLAG_OF_KEY.get(key) or "--" + key.partition(".")[2].replace("_", "-")


def _gcloud_commands(script: Script) -> list[list[Word]]:
    """Return the words of each gcloud command, from `gcloud` on."""
    found = []
    for command in script.commands:
        names = [os.path.basename(word.text).removeprefix("!") for word in command]  # a notebook writes !gcloud
        if "gcloud" in names and names[0] not in ("echo", "printf"):
            found.append([Word("gcloud"), *command[names.index("gcloud") + 1 :]])
    return found


def _is_create(command: list[Word]) -> bool:
    texts = [word.text for word in command]
    pairs = itertools.pairwise(text for text in texts if not text.startswith("-"))
    if _is_instance_create(command):  # a script may also make an ordinary VM
        return "--help" not in texts and bool(re.search(r"machine-type[= ]\S*(tpu|ct\d|\$)", " ".join(texts)))
    return "--help" not in texts and any(
        pair in (("tpu-vm", "create"), ("queued-resources", "create")) for pair in pairs
    )


def _is_instance_create(command: list[Word]) -> bool:
    return ("instances", "create") in itertools.pairwise(word.text for word in command)


def _read_pasted(text: str) -> Script:
    """Read the text. If it has no create of its own, also read what it hands to `bash -c` and the like."""
    script = read_script(text)
    if any(map(_is_create, _gcloud_commands(script))):
        return script
    runners = [words for words in script.commands if any(os.path.basename(word.text) in _RUNS_TEXT for word in words)]
    quoted = [word for words in runners for word in words if "gcloud " in word.text]
    if problem := next((word.problem for word in quoted if word.problem), None):
        raise ConfigError(problem)
    inner = read_script("\n".join(word.text for word in quoted), script.variables)
    notes = Word(notes=frozenset().union(*(word.notes for word in quoted)))
    return Script(script.commands + [[*words[:-1], words[-1] + notes] for words in inner.commands], inner.variables)


def _find_create(script: Script) -> list[Word]:
    found = {tuple(word.text for word in words): words for words in _gcloud_commands(script) if _is_create(words)}
    if len(found) != 1:
        raise ConfigError(
            "Expected one `gcloud compute tpus tpu-vm create`, `gcloud compute tpus queued-resources create` or "
            f"`gcloud compute instances create` with a TPU's machine type, and found "
            f"{len(found) or 'none'}. Paste one, in single quotes."
        )
    (create,) = found.values()
    for word in create:
        if word.problem:
            raise ConfigError(word.problem)
        if re.search("[\ud800-\udfff]", word.text):
            raise ConfigError(f"{word.text[:80]!a} in the command is not UTF-8 text. Retype it.")
    return create


def _property(script: Script, flag: str) -> str | None:
    """Return what a variable, or a `gcloud config set` in the script, gives gcloud in place of the flag."""
    name = _PROPERTIES[flag]
    value = script.variables.get(f"CLOUDSDK_{name.replace('/', '_').upper()}")
    for command in itertools.takewhile(lambda words: not _is_create(words), [] if value else _gcloud_commands(script)):
        words = [word for word in command if not word.text.startswith("-")]
        if [word.text.removeprefix("core/") for word in words[1:-1]] == ["config", "set", name.removeprefix("core/")]:
            value = words[-1]
    if value and value.problem and flag == "zone":
        raise ConfigError(value.problem)
    return value.text if value and not value.problem else None  # `init` says how to set a missing project


def translate(command: str) -> Translation:
    script = _read_pasted(command)
    create = _find_create(script)
    result = Translation(notes=sorted({note for word in create for note in word.notes}))
    is_instance = _is_instance_create(create)
    flags = Flags([word.text for word in create], *(INSTANCE_FLAGS if is_instance else (SWITCHES, FLAGS_WITH_VALUE)))
    shape = _COMMAND.fullmatch(positional := " ".join(flags.positional))
    if not shape:
        raise ConfigError(
            f"Expected one NAME after `create`, but without its flags the command is `{positional[:300]}`."
        )
    path = re.fullmatch(r"projects/([^/]+)/(?:locations|zones)/([^/]+)/\w+/([^/]+)", shape[2])
    project, zone, name = path.groups() if path else (flags.last("project"), flags.last("zone"), shape[2])
    project, zone = project or _property(script, "project"), zone or _property(script, "zone")
    if not zone:
        raise ConfigError("The command names no zone. Add --zone=ZONE to it.")
    if is_instance:
        tpu, network = gcloud_instance.instance_keys(flags, zone, result)
        tpu = {"name": _name(name)} | tpu
    else:
        tpu = _hardware(flags, name) | {"zone": zone} | _capacity(flags, zone, result) | _extras(flags, result)
        network = _network(flags, result)
    read_metadata(flags, tpu, network, result)
    if shape[1] == "tpus tpu-vm":
        if tpu["capacity"] in ("spot", "flex-start") or tpu["reservation"] or tpu["boot_disk"]:
            result.notes.append("The TPU is asked for through a queue, which these terms need in tpustack.")
        else:
            tpu["create"] = "direct"
    if not tpu["service_account"]:
        result.notes.append(
            "As with gcloud, workers use Compute Engine's default account, which must be able to write to the bucket. "
            "Remove tpustack:manage to give them an account of their own."
        )
    keys = {
        "gcp:project": project,
        "gcp:impersonateServiceAccount": flags.last("impersonate-service-account"),
        "tpustack:tpu": without_empty(tpu),
        "tpustack:network": without_empty(network),
        "tpustack:manage": None if tpu["service_account"] else {"service_account": False},
    }
    result.config = without_empty(keys)
    result.dropped += [f"--{name}" for name in flags.unread if name not in _IMMATERIAL]
    return result


def _name(text: str) -> str:
    name = slug(text)
    return slug(f"tpu-{name}") if name[:1].isdecimal() else name  # a name must start with a letter


def _hardware(flags: Flags, name: str) -> dict[str, Any]:
    accelerator, family, topology = flags.last("accelerator-type"), flags.last("type"), flags.last("topology")
    if family or topology:
        family, topology = (family or "").lower().replace("_", ""), (topology or "").lower()
        if family not in catalog.CLOUD_TPU_FAMILIES or not re.fullmatch(r"\d{1,4}(x\d{1,4}){1,3}", topology):
            raise ConfigError(
                f"Give both --type, one of {', '.join(catalog.CLOUD_TPU_FAMILIES)}, and --topology, such as 4x4."
            )
        chips = math.prod(map(int, topology.split("x")))
        accelerator = f"{family}-{chips * catalog.GENERATIONS[family].cores_in_name}"
    if accelerator == "":
        raise ConfigError("--accelerator-type is empty. Give it a type, such as v5litepod-16.")
    count = flags.last("node-count") or ""
    return {
        "name": _name(flags.last("node-id") or flags.last("node-prefix") or name),
        "accelerator": accelerator or "v2-8",  # gcloud's default
        "topology": topology,
        "slices": int(count) if count.isdecimal() and len(count) < 10 else count,
        "runtime": flags.last("version") or flags.last("runtime-version"),
    }


def _capacity(flags: Flags, zone: str, result: Translation) -> dict[str, Any]:
    model = (flags.last("provisioning-model") or "standard").lower().replace("_", "-")
    reservation = flags.last("reservation")
    for host in ("project", "folder", "organization"):
        if owner := flags.last(f"reservation-host-{host}"):
            reservation = f"{host}s/{owner}/locations/{zone}/reservations/-"
    capacity = {"standard": None, "reservation-bound": "reserved"}.get(model, model)
    if model == "reservation-bound":
        result.dropped.append("--provisioning-model=reservation-bound")
    if flags.last("reserved") or reservation:
        capacity = "reserved"
    for flag in ("spot", "preemptible", "best-effort"):
        if flags.last(flag):
            capacity = "spot"
            if flag != "spot":
                result.notes.append(f"--{flag} became `capacity: spot`, its successor.")
    return {
        "capacity": capacity,
        "reservation": reservation,
        "queue_limit": read_duration(flags.last("valid-until-duration")),
        "run_limit": read_duration(flags.last("max-run-duration")) if capacity == "flex-start" else None,
    }


def _extras(flags: Flags, result: Translation) -> dict[str, Any]:
    boot = flags.pairs("boot-disk")
    result.dropped += [f"--boot-disk {key}" for key in boot if key != "kms-key"]
    disks = map(split_pairs, flags.all("data-disk"))
    return {
        "service_account": flags.last("service-account"),
        "labels": flags.pairs("labels"),
        "tags": split_list(flags.last("tags") or ""),
        "boot_disk": without_empty({"kms_key": boot.get("kms-key")}),
        # gcloud's default mode is not ours.
        "data_disks": [{"disk": disk.get("source"), "mode": disk.get("mode", "read-write")} for disk in disks],
    }


def _network(flags: Flags, result: Translation) -> dict[str, Any]:
    first, *others = map(split_pairs, flags.all("network-config") or [""])
    if others:
        result.dropped.append("--network-config after the first")
    private = flags.last("internal-ips") or first.get("external-ips", "").lower() == "false"
    names = {key: flags.last(key) or first.get(key) for key in ("network", "subnetwork")}
    return network_keys(names, bool(private), result)
