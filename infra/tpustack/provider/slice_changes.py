"""Compares Slice's inputs with its stored state. It makes no call."""

from tpustack.capacity.backend import SliceStatus
from tpustack.core.digests import digest_of
from tpustack.provider.slice_state import SliceInputs, SliceState


def settings_digest(new: SliceInputs) -> str:
    """Return a digest of what can change on a live slice."""
    price = [] if new.tpu.price is None else [new.tpu.price]
    others = [new.declared_digest, new.prices] if new.tpu.fallback else []
    access = (new.network.access, new.network.os_login, new.impersonate)
    return digest_of(new.tpu.labels, new.tpu.tags, *access, new.bucket, *price, *others)


def script_digest(new: SliceInputs) -> str | None:
    return new.tpu.startup_script and digest_of(new.tpu.startup_script)


def changed_hardware(old: SliceState, new: SliceInputs, status: SliceStatus) -> list[str]:
    """Return the keys whose change needs other hardware than the slice has."""
    option = None if status.lost else new.option_of(status)
    if option and option.tpu.runtime in (None, status.runtime):
        return []
    wanted = new.hardware()
    changed = [key for key in sorted(wanted.keys() | old.hardware.keys()) if wanted.get(key) != old.hardware.get(key)]
    # The runtime of a lost slice may have been that of a fallback.
    is_comparable = not (status.lost and new.tpu.fallback)
    if is_comparable and new.tpu.runtime not in (None, old.runtime if status.lost else status.runtime):
        changed.append("runtime")
    if not status.lost and status.zone not in new.tpu.zone:
        changed.append("zone")
    if not changed and old.queued and not status.lost and not option:
        changed.append("fallback")
    return changed
