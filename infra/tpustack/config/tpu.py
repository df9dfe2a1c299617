"""The `tpustack:tpu` key: which hardware, where, and on what terms."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from tpustack.config import catalog
from tpustack.config.compute_rules import check_for_compute_engine
from tpustack.config.document import InvalidKeyError
from tpustack.config.fields import Duration, Section, Text, lowered, matching, one_or_many
from tpustack.core.apis import COMPUTE, TPU

MAX_FLEX_START = 7 * 86400


def _zone(text: str) -> str:
    if re.fullmatch(r"[a-z]+-[a-z]+\d+", text):
        zones = {zone for generation in catalog.GENERATIONS.values() for zone in generation.zones.split()}
        inside = sorted(zone for zone in zones if catalog.region_of(zone) == text) or [f"{text}-a"]
        raise ValueError(f"{text!r} is a region, not a zone. Use one of its zones, such as {' or '.join(inside)}")
    if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z][a-z0-9]*", text):
        raise ValueError(f"{text!r} is not a zone. Write one such as us-west4-a")
    return text


Zone = Annotated[str, lowered, AfterValidator(_zone)]
ResourceName = Annotated[
    str,
    matching(
        r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", "up to 63 lowercase letters, digits and inner hyphens, a letter first"
    ),
]
LabelKey = Annotated[
    str, matching(r"(?!tpustack-)[a-z][a-z0-9_-]{0,62}", "lowercase letters, digits, - and _, without `tpustack-`")
]
LabelValue = Annotated[Text, matching(r"[a-z0-9_-]{0,63}", "up to 63 lowercase letters, digits, - and _")]
Capacity = Literal["on-demand", "spot", "reserved", "flex-start"]
Api = Literal["tpu", "compute"]
AcceleratorType = Annotated[str, AfterValidator(catalog.canonical_accelerator)]
Zones = Annotated[list[Zone], Field(min_length=1), one_or_many]
Creation = Literal["queued", "direct", "existing"]


class BootDisk(Section):
    size_gb: int | None = Field(None, ge=10)
    """Size of each worker's boot disk."""
    image: Annotated[str, matching(r".*projects/.+/images/.+", "projects/PROJECT/global/images/NAME")] | None = None
    """A Compute Engine image, by full path, to boot instead of the runtime's own."""
    kms_key: str | None = None
    """A Cloud KMS key to encrypt the disk with."""

    def without_image(self) -> "BootDisk | None":
        if self.size_gb or self.kms_key:
            return self.model_copy(update={"image": None})
        return None


class DataDisk(Section):
    shorthands = ("string",)
    disk: str
    """An existing disk in the TPU's zone, by name or full path. Mount it in `startup_script`."""
    mode: Literal["read-only", "read-write"] = "read-only"
    """How the workers attach it."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"disk": value} if isinstance(value, str) else value


class Fallback(Section):
    shorthands = ("string",)
    accelerator: AcceleratorType | None = None
    """Another type. A plain name in the list stands for this key alone."""
    zone: Zones | None = None
    """Other zones."""
    capacity: Annotated[Capacity, lowered] | None = None
    """Other terms."""
    api: Annotated[Api, lowered] | None = None
    """The other API."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"accelerator": value} if isinstance(value, str) else value


class TpuConfig(Section):
    accelerator: AcceleratorType
    """The type, such as `v5litepod-16` (or `v5e-16`), `v4-32`, `v6e-8` or `tpu7x-16`."""
    zone: Zones
    """One zone, or a list in order of preference."""
    capacity: Annotated[Capacity, lowered] = "on-demand"
    """The terms on which the chips are bought."""
    api: Annotated[Api, lowered] | None = None
    """`compute` buys a v5p or v6e through [Compute Engine](hardware.md#compute-engine), as `tpu7x` always is."""
    fallback: Annotated[list[Fallback], Field(max_length=16), one_or_many] = []
    """[Other hardware that will do](hardware.md#falling-back), in order of preference."""
    create: Annotated[Creation, lowered] = "queued"
    """Through a queued resource, as a plain TPU VM, or not at all. An existing TPU is never deleted."""
    name: ResourceName | None = None
    """The TPU's name, the stack's by default. Six characters of the owner id are appended, unless it is `existing`."""
    runtime: str | None = None
    """The runtime image of the Cloud TPU API. Each generation has a default."""
    topology: Annotated[str, lowered, matching(r"\d+x\d+(x\d+)?", "a shape such as 4x4 or 2x2x4")] | None = None
    """The arrangement of the chips, if not the type's usual one."""
    slices: int = Field(1, ge=1, le=256)
    """How many slices form the job (multislice)."""
    reservation: str | None = None
    """With `capacity: reserved`: which reservation, by name or full path."""
    service_account: Annotated[str, matching(r"[^@\s]+@[^@\s]+", "the account's email address")] | None = None
    """An account of your own for the workers. By default the stack makes one."""
    startup_script: str | None = Field(None, max_length=100_000)
    """Script text that each worker runs as root when it boots. Set-up waits for it."""
    boot_disk: BootDisk | None = None
    """Changes to the workers' boot disks."""
    data_disks: Annotated[list[DataDisk], one_or_many] = []
    """Existing disks to attach."""
    labels: dict[LabelKey, LabelValue] = Field({}, max_length=56)
    """Labels for the TPU."""
    tags: Annotated[list[ResourceName], one_or_many] = []
    """Network tags, for firewall rules of your own."""
    queue_limit: Duration = 7200
    """How long a request waits in one zone before it is given up."""
    run_limit: Duration | None = None
    """With `capacity: flex-start`: how long Google lets the slice run, 7d by default and at most."""
    price: float | None = Field(None, ge=0, allow_inf_nan=False)
    """What you pay per hour for all of it, in dollars, instead of the list price. With a grant, 0."""

    @property
    def hardware(self) -> catalog.Accelerator:
        return catalog.accelerator(self.accelerator)

    @property
    def chosen_api(self) -> str:
        generation = self.hardware.generation
        return self.api or (COMPUTE if generation and not generation.api_type else TPU)

    @property
    def is_group(self) -> bool:
        """Whether it is a managed instance group, whose request never expires."""
        return self.chosen_api == COMPUTE and self.hardware.hosts > 1

    @property
    def options(self) -> list["TpuConfig"]:
        """The first choice of hardware and then each fallback, every one as a whole config."""
        first = self.model_copy(update={"fallback": []})
        return [first, *map(first._overridden, self.fallback)]

    @property
    def all_zones(self) -> list[str]:
        return list(dict.fromkeys(zone for option in self.options for zone in option.zone))

    @property
    def apis(self) -> list[str]:
        return list(dict.fromkeys(option.chosen_api for option in self.options))

    def describe(self) -> str:
        """Name the hardware and its terms, so that two entries of one stack can be told apart."""
        through = " on Compute Engine" if self.api == COMPUTE else ""
        return f"{self.capacity} {self.accelerator}{through}"

    def _overridden(self, entry: Fallback) -> "TpuConfig":
        """Return this config with the entry's keys, and without those that only make sense for what they replace."""
        other = self.model_copy(update=entry.model_dump(exclude_none=True))
        dropped = []
        generation = other.hardware.generation
        is_sold_by_both = generation is not None and bool(generation.api_type and generation.compute)
        if not (entry.api or is_sold_by_both):
            other = other.model_copy(update={"api": None})
        if other.accelerator != self.accelerator:
            dropped += ["topology", "price"]
        if (other.hardware.family, other.chosen_api) != (self.hardware.family, self.chosen_api):
            dropped += ["runtime", "reservation"]
            other = other.model_copy(update={"boot_disk": self.boot_disk and self.boot_disk.without_image()})
        if other.capacity != self.capacity:
            dropped += ["reservation", "run_limit", "price"]
        if other.zone != self.zone:
            dropped.append("reservation")
        return other.model_copy(update=dict.fromkeys(dropped))

    @property
    def runtime_version(self) -> str:
        generation = self.hardware.generation
        if self.chosen_api == COMPUTE and self.hardware.compute:
            return self.hardware.compute.image_family
        return self.runtime or (generation.runtime if generation else "")

    @property
    def region(self) -> str:
        return catalog.region_of(self.zone[0])

    @property
    def hourly_cost(self) -> float | None:
        return self.prices.get(self.zone[0])

    @property
    def prices(self) -> dict[str, float]:
        """The dollars per hour in each zone where they are known."""
        if self.price is not None:
            return dict.fromkeys(self.zone, self.price)
        terms = (self.capacity == "spot", self.capacity == "flex-start")
        listed = {zone: self.hardware.hourly_cost(zone, *terms) for zone in self.zone}
        return {zone: cost * self.slices for zone, cost in listed.items() if cost is not None}

    @model_validator(mode="after")
    def _api_fits(self) -> Self:
        hardware = self.hardware
        if self.chosen_api == COMPUTE:
            check_for_compute_engine(self)
        elif hardware.generation and not hardware.generation.api_type:
            raise InvalidKeyError("api", f"only Compute Engine sells {hardware.family}. Remove this key")
        return self

    @model_validator(mode="after")
    def _capacity_fits(self) -> Self:
        if self.reservation and self.capacity != "reserved":
            fix = "Set `capacity: reserved`, or remove `reservation`"
            raise InvalidKeyError("reservation", f"{self.capacity} capacity cannot use a reservation. {fix}")
        if self.run_limit and (self.capacity != "flex-start" or self.run_limit > MAX_FLEX_START):
            raise InvalidKeyError("run_limit", "needs `capacity: flex-start` and at most 7d. Otherwise use job.ttl")
        if len(set(self.zone)) < len(self.zone):
            raise InvalidKeyError("zone", "a zone is listed twice. Keep one")
        tied = {"reserved capacity": self.capacity == "reserved", "a data disk": self.data_disks}
        for what, present in (tied | {f"`create: {self.create}`": self.create != "queued"}).items():
            if present and len(self.zone) > 1:
                raise InvalidKeyError("zone", f"{what} is tied to one zone. List only that zone")
        return self

    @model_validator(mode="after")
    def _creation_fits(self) -> Self:
        if self.create == "existing" and not self.name:
            raise InvalidKeyError("name", "`create: existing` needs the name of the TPU. Add it")
        queue_only = {
            "capacity": self.capacity in ("spot", "flex-start"),
            "slices": self.slices > 1 and self.create != "existing",
            "reservation": self.reservation,
            "boot_disk": self.boot_disk,
            "fallback": self.fallback,
        }
        for key, present in queue_only.items():
            if present and self.create != "queued":
                raise InvalidKeyError(key, f"this needs a queue. Remove it, or remove `create: {self.create}`")
        for key in ("startup_script", "data_disks", "labels", "tags", "topology", "runtime"):
            if getattr(self, key) and self.create == "existing":
                raise InvalidKeyError(key, "an existing TPU is used as it is. Remove this key")
        return self

    @model_validator(mode="after")
    def _hardware_fits(self) -> Self:
        hardware, generation = self.hardware, self.hardware.generation
        if not generation:
            if self.topology or not (self.runtime or self.create == "existing"):
                known = ", ".join(catalog.GENERATIONS)
                problem = f"{hardware.family} is not one of {known}. To try it anyway, set `runtime` and no `topology`"
                raise InvalidKeyError("accelerator", problem)
            return self
        if self.slices > 1 and not generation.multislice:
            raise InvalidKeyError("slices", f"{hardware.family} has no multislice. Use v4 or later, or one slice")
        if self.topology and (chips := math.prod(map(int, self.topology.split("x")))) != hardware.chips:
            usual = f", such as {hardware.topology}" if hardware.topology else ""
            problem = f"{self.topology} is {chips} chips. {hardware.name} needs a shape of {hardware.chips}{usual}"
            raise InvalidKeyError("topology", problem)
        if (self.runtime, hardware.family) in catalog.FAILING_RUNTIMES:
            fix = f"Remove `runtime` to get {generation.runtime}"
            raise InvalidKeyError("runtime", f"{self.runtime} cannot drive the chips of {hardware.family}. {fix}")
        return self

    @model_validator(mode="after")
    def _fallbacks_fit(self) -> Self:
        if not self.fallback:
            return self
        asked: set[tuple[str, ...]] = set()
        for number, option in enumerate(self.options, -1):
            try:
                TpuConfig.model_validate(option.model_dump(mode="json", exclude_defaults=True))
            except ValidationError as error:
                cause = error.errors()[0]["ctx"]["error"]
                raise InvalidKeyError(("fallback", number), f"with this entry, {cause.path[0]}: {cause}") from None
            if self.data_disks and option.zone != self.zone:
                raise InvalidKeyError(("fallback", number), "a data disk is tied to one zone. Remove this entry's")
            choices = {(option.accelerator, option.capacity, option.chosen_api, zone) for zone in option.zone}
            if choices & asked:
                raise InvalidKeyError(("fallback", number), "this asks again for what is listed before it. Change it")
            asked |= choices
        return self

    def doubts(self) -> list[tuple[str, str]]:
        """Keys whose value the catalog does not know. Google may know better, so these only warn."""
        hardware, generation = self.hardware, self.hardware.generation
        found = []
        if not hardware.listed:
            found.append(("accelerator", f"{hardware.name} is not in the catalog, so its shape is a guess"))
        listed_for = catalog.runtime_families(self.runtime_version)
        if self.runtime and not listed_for:
            found.append(("runtime", f"{self.runtime} is not a runtime that tpustack knows"))
        elif generation and self.chosen_api == TPU and hardware.family not in listed_for:
            fix = f"If the job finds no chips, remove `runtime` to get {generation.runtime}"
            found.append(("runtime", f"Google does not list {self.runtime} for {hardware.family}. {fix}"))
        if hardware.family in catalog.ALLOWLISTED and self.capacity in ("spot", "flex-start"):
            found.append(
                ("capacity", f"Google sells {hardware.family} as {self.capacity} only to projects on its allowlist")
            )
        if generation:
            flex = self.capacity == "flex-start"
            zones = (generation.flex_start_zones if flex else generation.zones).split()
            what = f"{hardware.family} flex-start" if flex else hardware.family
            known = ", ".join(zones) or "none"
            unknown = [zone for zone in self.zone if zone not in zones]
            found += [("zone", f"{zone} is not known to offer {what}. Known zones: {known}") for zone in unknown]
        return found
