"""Turns the flags of `gcloud compute instances create` for a TPU machine type into a stack's keys."""

import re
from typing import Any

from tpustack.config import catalog
from tpustack.core.errors import ConfigError
from tpustack.project.gcloud_flags import (
    Flags,
    Translation,
    network_keys,
    read_duration,
    split_list,
    split_pairs,
    without_empty,
)

# With gcloud's global flags, every flag of the command in gcloud 528 and 588, on any track.
SWITCHES = (
    "boot-disk-auto-delete can-ip-forward confidential-compute custom-extensions deletion-protection "
    "enable-display-device enable-nested-virtualization enable-uefi-networking enable-watchdog-timer "
    "erase-windows-vss-signature expose-host-topology graceful-shutdown identity-certificate latency-tolerant "
    "no-address no-public-ptr-domain no-scopes no-service-account preemptible public-dns public-ptr "
    "require-csek-key-create restart-on-failure shielded-integrity-monitoring shielded-secure-boot shielded-vtpm "
    "skip-guest-os-shutdown"
)
FLAGS_WITH_VALUE = (
    "accelerator address availability-domain boot-disk-device-name boot-disk-interface boot-disk-kms-key "
    "boot-disk-kms-key-service-account boot-disk-kms-keyring boot-disk-kms-location boot-disk-kms-project "
    "boot-disk-provisioned-iops boot-disk-provisioned-throughput boot-disk-size boot-disk-type "
    "confidential-compute-type create-disk csek-key-file current-cpus current-memory custom-cpu custom-memory "
    "custom-vm-type description discard-local-ssds-at-termination-timestamp disk external-ipv6-address "
    "external-ipv6-prefix-length graceful-shutdown-max-duration host-error-timeout-seconds hostname identity "
    "identity-type image image-family image-family-scope image-project instance-kms-key "
    "instance-kms-key-service-account instance-kms-keyring instance-kms-location instance-kms-project "
    "instance-termination-action internal-ipv6-address internal-ipv6-prefix-length ipv6-address ipv6-network-tier "
    "ipv6-prefix-length ipv6-public-ptr-domain key-revocation-action-type labels local-nvdimm local-ssd "
    "local-ssd-encryption-mode local-ssd-recovery-timeout machine-type maintenance-freeze-duration "
    "maintenance-interval maintenance-policy max-run-duration metadata metadata-from-file min-cpu-platform "
    "min-node-cpu network network-interface network-interface-from-file network-interface-from-json-string "
    "network-performance-configs network-tier node node-affinity-file node-group node-project numa-node-count "
    "on-host-maintenance partner-metadata partner-metadata-from-file performance-monitoring-unit "
    "post-key-revocation-action-type preemption-notice-duration private-ipv6-google-access-type private-network-ip "
    "provisioning-model public-ptr-domain request-valid-for-duration reservation reservation-affinity "
    "resource-manager-tags resource-policies scopes secure-tags service-account source-instance-template "
    "source-instant-snapshot source-machine-image source-machine-image-csek-key-file source-snapshot "
    "source-snapshot-region stack-type subnet tags termination-time threads-per-core turbo-mode visible-core-count "
    "vsock-mode windows-license-optimization-mode zone"
)
# What a TPU VM needs anyway, and tpustack sets by itself.
_SET_FOR_YOU = (
    "maintenance-policy on-host-maintenance instance-termination-action reservation-affinity threads-per-core"
)
_GB_PER_UNIT = {"": 1, "g": 1, "t": 1024}


def instance_keys(flags: Flags, zone: str, result: Translation) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys under `tpustack:tpu`, but for the name, and those under `tpustack:network`."""
    machine = (flags.last("machine-type") or "").rpartition("/")[2]
    hardware = catalog.accelerator_of_machine(machine)
    if not (hardware and hardware.compute and hardware.generation):
        offers = (catalog.GENERATIONS[family].compute for family in catalog.COMPUTE_FAMILIES)
        known = ", ".join(name for offer in offers if offer for name in offer.machine_types.values())
        raise ConfigError(f"--machine-type={machine[:80]} is not a TPU that Compute Engine sells. Use one of {known}.")
    for flag in _SET_FOR_YOU.split():
        flags.all(flag)
    disks = [split_pairs(text) for text in flags.all("disk")]
    tpu = {
        "accelerator": hardware.name,
        "api": "compute" if hardware.generation.api_type else None,
        "zone": zone,
        **_capacity(flags, result),
        "service_account": flags.last("service-account"),
        "labels": flags.pairs("labels"),
        "tags": split_list(flags.last("tags") or ""),
        "boot_disk": _boot_disk(flags, hardware.compute, result),
        "data_disks": [
            {"disk": disk.get("name"), "mode": "read-only" if disk.get("mode") == "ro" else "read-write"}
            for disk in disks
        ],
    }
    if not any("cloud-platform" not in scope for scope in split_list("".join(flags.unread.get("scopes", [])[-1:]))):
        flags.all("scopes")
    return tpu, _network(flags, result)


def _capacity(flags: Flags, result: Translation) -> dict[str, Any]:
    model = (flags.last("provisioning-model") or "standard").lower().replace("_", "-")
    capacity = {"standard": None, "reservation-bound": "reserved"}.get(model, model)
    if reservation := flags.last("reservation"):
        capacity = "reserved"
    if flags.last("preemptible"):
        capacity = "spot"
        result.notes.append("--preemptible became `capacity: spot`, its successor.")
    return {
        "capacity": capacity,
        "reservation": reservation,
        "queue_limit": read_duration(flags.last("request-valid-for-duration")),
        "run_limit": read_duration(flags.last("max-run-duration")) if capacity == "flex-start" else None,
    }


def _boot_disk(flags: Flags, offer: catalog.ComputeOffer, result: Translation) -> dict[str, Any]:
    created = [split_pairs(text) for text in flags.all("create-disk")]
    boot = next((disk for disk in created if disk.get("boot", "").lower() == "yes"), {})  # as the console writes it
    if len(created) > bool(boot):
        result.dropped.append("--create-disk")
    project = flags.last("image-project") or boot.get("image-project")
    family, name = flags.last("image-family") or boot.get("image-family"), flags.last("image") or boot.get("image")
    image = f"family/{family}" if family else name
    if image and "projects/" not in image:
        if not project:
            raise ConfigError("The image's project is not known. Add --image-project to the command.")
        image = f"projects/{project}/global/images/{image}"
    if (flags.last("boot-disk-type") or boot.get("type") or offer.boot_disk_type) != offer.boot_disk_type:
        result.dropped.append("--boot-disk-type")
    size = flags.last("boot-disk-size") or boot.get("size")
    parts = re.fullmatch(r"(\d{1,6}) ?(?:([gt])i?b?)?", (size or "0").lower())
    if not parts:
        raise ConfigError(f"--boot-disk-size={(size or '')[:80]} is not a size. Write one such as 200GB.")
    keys = {
        "size_gb": int(parts[1]) * _GB_PER_UNIT[parts[2] or ""],
        "image": None if image == offer.image else image,
        "kms_key": flags.last("boot-disk-kms-key"),
    }
    return without_empty(keys)


def _network(flags: Flags, result: Translation) -> dict[str, Any]:
    first, *others = map(split_pairs, flags.all("network-interface") or [""])
    if others:
        result.dropped.append("--network-interface after the first")
    names = {
        "network": flags.last("network") or first.get("network"),
        "subnetwork": flags.last("subnet") or first.get("subnet"),
    }
    return network_keys(names, bool(flags.last("no-address")) or "no-address" in first, result)
