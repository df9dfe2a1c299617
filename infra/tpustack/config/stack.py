"""The keys of a stack file under `tpustack:`, and the rules that span them."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainSerializer,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from tpustack.config.catalog import region_of
from tpustack.config.data import BucketName, DataConfig, DatasetConfig
from tpustack.config.document import InvalidKeyError
from tpustack.config.each import expand
from tpustack.config.fields import (
    Duration,
    JobNamePattern,
    Section,
    SweepValues,
    VariableName,
    Variables,
    lowered,
    matching,
    one_or_many,
)
from tpustack.config.tpu import DataDisk, ResourceName, TpuConfig
from tpustack.core.data import DEFAULT_CACHE_BYTES, disk_name
from tpustack.core.webhook import EVENTS

AddressRange = Annotated[str, AfterValidator(lambda text: str(ipaddress.ip_network(text, strict=False)))]
Access = Literal["external", "internal", "iap"]
Teardown = Literal["never", "on-success", "always"]
Event = Annotated[
    Literal["granted", "started", "succeeded", "failed", "preempted", "gave-up", "idle", "released", "stuck"],
    BeforeValidator(lambda value: re.sub("[ _]", "-", value.strip().lower()) if isinstance(value, str) else value),
]
Target = Literal["gcp", "local"]


class Store(Section):
    shorthands = ("string", "boolean")
    name: str | None = None
    existing: bool = False
    """Use the one called `name` as it is; never create or delete it."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if _is_switch(value, "true", "yes", "on"):
            return {}
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _existing_is_named(self) -> Self:
        if self.existing and not self.name:
            raise InvalidKeyError("name", "`existing: true` needs a name. Add it")
        return self


def _is_switch(value: object, *words: str) -> bool:
    return isinstance(value, str | bool) and str(value).lower() in words


def _cache_bytes(value: object) -> int:
    if _is_switch(value, "true", "yes", "on"):
        return DEFAULT_CACHE_BYTES
    if _is_switch(value, "false", "no", "off", "none") or value in (0, "0"):
        return 0
    if not re.fullmatch(r"\d{1,15}(\.\d+)? ?([kmgt]i?b?|b)", str(value).strip().lower()):
        raise ValueError(f"{value!r} is not a size. Write it with a unit, such as 500MB or 5GB, or write false")
    return int(TypeAdapter(ByteSize).validate_python(re.sub("[bB]?$", "B", str(value).strip(), count=1)))


CacheSize = Annotated[
    int,
    BeforeValidator(_cache_bytes),
    PlainSerializer(lambda count: f"{count}B"),
    WithJsonSchema({"type": ["string", "boolean"], "title": "size", "examples": ["500MB", "5GB", False]}),
]


class BucketConfig(Store):
    name: BucketName | None = None
    """`PROJECT-NAME-STACK` by default, where NAME is [the Pulumi project's](teams.md#several-projects)."""
    retain: bool = True
    """Keep the bucket on `destroy`. With `false`, `destroy` deletes it, unless another deployment has data there."""
    soft_delete: bool | None = None
    """Keep and pay for deleted or overwritten objects for 7 days. Unset: off in a new bucket, as it is in others."""
    mount: bool = False
    """Also give the job its output [as a folder](data.md#checkpoints-as-files), `$TPUSTACK_OUTPUT_DIR`."""

    @model_validator(mode="after")
    def _existing_is_left_alone(self) -> Self:
        if self.existing and self.soft_delete is not None:
            flag = "--soft-delete-duration=7d" if self.soft_delete else "--clear-soft-delete"
            fix = f"gcloud storage buckets update gs://{self.name} {flag}"
            raise InvalidKeyError("soft_delete", f"an existing bucket is never changed. Remove this, and run `{fix}`")
        return self


class RegistryConfig(Store):
    name: ResourceName | None = None
    """The repository's id, in the first zone's region. By default it is made from the stack's name."""
    retain: bool = False
    """Keep the repository and its images on `destroy`. The next `up` adopts it."""


class NetworkConfig(Section):
    network: str = "default"
    """The VPC network, by name or full path."""
    subnetwork: str | None = None
    """The subnetwork, by name or full path. Needed on a custom-mode network."""
    project: str | None = None
    """The host project, for a shared VPC."""
    access: Annotated[Access, lowered] = "external"
    """How SSH reaches the workers. With `internal` and `iap` they get no public address."""
    allowed_sources: Annotated[list[AddressRange], one_or_many] = []
    """Address ranges to open SSH to. By default no rule is added, except IAP's own range for `iap`."""
    nat: bool = False
    """Add Cloud NAT, so that workers with no public address can install packages."""
    os_login: bool | None = None
    """Log in through OS Login. By default this follows the project's metadata."""

    def network_path(self, project: str) -> str:
        return resource_path(self.network, f"projects/{self.project or project}/global/networks")

    def subnetwork_path(self, project: str, region: str) -> str:
        """Return the subnetwork's path. With none named, it is an auto-mode network's own in the region."""
        name = self.subnetwork or self.network.rpartition("/")[2]
        return resource_path(name, f"projects/{self.project or project}/regions/{region}/subnetworks")


def resource_path(name: str, collection: str) -> str:
    return name[name.index("projects/") :] if "projects/" in name else f"{collection}/{name.rpartition('/')[2]}"


class NotifyConfig(Section):
    shorthands = ("string",)
    secret: VariableName
    """The name of the secret that holds the webhook's URL."""
    events: Annotated[list[Event], one_or_many] = []
    """The [events](unattended.md#messages) to send. All by default."""
    format: Annotated[Literal["auto", "slack", "discord", "ntfy", "json"], lowered] = "auto"
    """`auto` goes by the URL's host, and sends JSON to one that it does not know."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        value = {"secret": value} if isinstance(value, str) else value
        if isinstance(value, dict) and "://" in str(value.get("secret")):
            command = "pulumi config set --secret --path tpustack:secrets.WEBHOOK"
            raise InvalidKeyError("secret", f"a webhook's URL is a secret. Run `{command}`, and write WEBHOOK here")
        return value

    @property
    def chosen_events(self) -> list[str]:
        return list(self.events or EVENTS)


class JobConfig(Section):
    name: JobNamePattern | None = None
    """Names the output folder. The workload's name by default. With `each`, `{LR}` stands for that variable's value."""
    each: dict[VariableName, SweepValues] = {}
    """A [sweep](queue.md#a-sweep-in-the-stack-file): a list of values per variable. Each combination is one job."""
    wait: bool = False
    """Make `pulumi up` wait for the job, and fail if it fails."""
    env: Variables = {}
    """Variables, over the workload's own. `null` unsets one."""
    retries: int = Field(0, ge=0)
    """How often the slice starts a job again after it has failed. No client needs to be running."""
    preemption_retries: int = Field(100, ge=0)
    """How often a job starts again after losing a worker or its slice. A new slice needs a keeper or `watch`."""
    stall_limit: Duration | None = None
    """Fail the job when no worker has printed anything for this long."""
    teardown: Annotated[Teardown, lowered] = "never"
    """When the slice deletes itself after the job ends."""
    ttl: Duration | None = None
    """The slice deletes itself this long after it was granted, whatever is running."""
    idle: Duration | None = None
    """The slice deletes itself when it has had no job, set-up, `exec` or open `tpustack ssh` for this long."""
    notify: NotifyConfig | None = None
    """Send messages to a webhook: the name of the secret that holds its URL."""
    compile_cache: CacheSize = DEFAULT_CACHE_BYTES
    """The most that the [compile cache](data.md#the-compile-cache) in the bucket holds. `false` turns it off."""

    @model_validator(mode="after")
    def _names_are_valid(self) -> Self:
        expand(self.name or "job", self.each)
        return self

    @property
    def releases_slice(self) -> bool:
        return self.teardown != "never" or self.ttl is not None or self.idle is not None


class JobOverrides(Section):
    """The keys of `job` that a command line can give."""

    name: JobNamePattern | None = None
    each: dict[VariableName, SweepValues] = {}
    env: Variables = {}


class KeeperConfig(Section):
    shorthands = ("boolean",)
    region: Annotated[str, lowered, matching(r"[a-z]+-[a-z]+\d+", "a region, such as us-central1")] = "us-central1"
    """Where it runs. It need not be near the slice, and must have Cloud Run and Cloud Scheduler."""
    interval: Duration = 300
    """How often it looks: a number of minutes that divides an hour."""
    image: Annotated[str, matching(r"\w[\w./:@-]*", "an image's name, such as python:3.13-slim")] = "python:3.13-slim"
    """Any image that Cloud Run can pull and that has `python3`, 3.11 or later."""
    detach: bool = False
    """Make `pulumi up` return once the request is filed and the job is stored."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {} if _is_switch(value, "true", "yes", "on") else value

    @model_validator(mode="after")
    def _interval_fits_cron(self) -> Self:
        if self.interval % 60 or 3600 % self.interval:
            raise InvalidKeyError("interval", "use whole minutes that divide an hour, such as 2m, 5m, 15m or 1h")
        return self

    @property
    def cron(self) -> str:
        return "0 * * * *" if self.interval == 3600 else f"*/{self.interval / 60:g} * * * *"


class ManageConfig(Section):
    apis: bool = True
    """Enable the Google APIs that the stack uses."""
    service_account: bool = True
    """Make a service account. With `false` and no `tpu.service_account`, workers use Compute Engine's default."""
    iam: bool = True
    """Grant the workers' account its roles."""
    firewall: bool = True
    """Add firewall rules."""


class StackConfig(Section):
    tpu: TpuConfig
    """The hardware."""
    bucket: BucketConfig | None = None
    """A bucket for checkpoints, logs and recovery: `{}` for the defaults, or a name."""
    registry: RegistryConfig | None = None
    """An Artifact Registry repository for built images: `{}` for the defaults, or a name."""
    data: DataConfig = []
    """[Datasets](data.md) by name, each a folder in `$TPUSTACK_DATA`. Or a list of buckets that the job may read."""
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    """Where the workers sit and how they are reached."""
    workload: str | None = None
    """A name under `workloads/`, or a path. Leave it out for bare hardware."""
    job: JobConfig = Field(default_factory=JobConfig)
    """How the workload is run."""
    keeper: KeeperConfig | None = None
    """Recover from the cloud, with no client running: `{}` for the defaults."""
    manage: ManageConfig = Field(default_factory=ManageConfig)
    """What to leave to an administrator."""
    target: Annotated[Target, lowered] = "gcp"
    """`local` runs the stack against the rehearsal cloud on this machine."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        stores = [key for key in ("bucket", "registry", "keeper", "data") if key in value]
        return value | {key: None for key in stores if _is_switch(value[key], "false", "no", "off", "none")}

    @property
    def datasets(self) -> dict[str, DatasetConfig]:
        """The named data, sorted, since Pulumi does not keep a mapping's order."""
        return dict(sorted(self.data.items())) if isinstance(self.data, dict) else {}

    @property
    def has_groups(self) -> bool:
        """Whether its slice may be a managed instance group."""
        return any(option.is_group for option in self.tpu.options)

    @property
    def data_buckets(self) -> list[str]:
        if isinstance(self.data, list):
            return self.data
        return [each.source.split("/")[2] for each in self.datasets.values() if each.source]

    @property
    def tpu_with_disks(self) -> TpuConfig:
        """`tpu`, with the disks of the named data attached after its own."""
        disks = {disk_name(each.disk): each for each in self.tpu.data_disks}
        added = {disk_name(each.disk): DataDisk(disk=each.disk) for each in self.datasets.values() if each.disk}
        if not added or self.tpu.create == "existing":
            return self.tpu
        new = [disk for name, disk in sorted(added.items()) if name not in disks]
        return self.tpu.model_copy(update={"data_disks": [*self.tpu.data_disks, *new]})

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        self._check_keeper()
        self._check_disks()
        key = "job.ttl" if self.job.ttl else "job.idle" if self.job.idle else "job.teardown"
        if self.job.releases_slice and not self.bucket:
            raise InvalidKeyError(key, "the slice records its release in a bucket. Add `tpustack:bucket: {}`")
        if self.job.releases_slice and self.tpu.create != "queued":
            raise InvalidKeyError(key, f"only a queued slice can delete itself. Remove `create: {self.tpu.create}`")
        if self.has_groups and not self.bucket:
            problem = "an instance group that is granted after you have left needs a bucket to know it, and free itself"
            key = "tpu.accelerator" if self.tpu.is_group else "tpu.fallback"
            raise InvalidKeyError(key, f"{problem}. Add `tpustack:bucket: {{}}`")
        if self.job.each and not self.workload:
            raise InvalidKeyError("job.each", "there is no job to repeat. Add a workload, or remove this")
        if self.job.teardown != "never" and not self.workload:
            raise InvalidKeyError("job.teardown", "there is no job to wait for. Add a workload, or use job.ttl")
        if len({region_of(zone) for zone in self.tpu.all_zones}) > 1:
            for name in ("subnetwork", "nat"):
                if getattr(self.network, name):
                    raise InvalidKeyError(f"network.{name}", "this is tied to one region. List zones of one region")
        if self.network.project and not self.network.subnetwork:
            raise InvalidKeyError("network.subnetwork", "a shared VPC needs its subnetwork named. Add it")
        if self.network.allowed_sources and not self.manage.firewall:
            raise InvalidKeyError("network.allowed_sources", "this adds a firewall rule, but manage.firewall is false")
        return self

    def _check_disks(self) -> None:
        zone = self.tpu.zone[0]
        for name, dataset in self.datasets.items():
            if dataset.disk and len(self.tpu.all_zones) > 1:
                raise InvalidKeyError(
                    "tpu.zone", f"the disk of the data {name} is tied to one zone. List only that zone"
                )
            if dataset.disk and "/" in dataset.disk and f"/zones/{zone}/" not in dataset.disk:
                raise InvalidKeyError(f"data.{name}.disk", f"this is not in the TPU's zone, {zone}. Change one of them")

    def _check_keeper(self) -> None:
        if not self.keeper:
            return
        if not self.bucket:
            raise InvalidKeyError("keeper", "a new slice sets itself up from a bucket. Add `tpustack:bucket: {}`")
        if self.tpu.create != "queued":
            raise InvalidKeyError(
                "keeper", f"only a queued slice can be bought again. Remove `create: {self.tpu.create}`"
            )
        if not (self.manage.service_account and self.manage.iam):
            key = "manage.iam" if self.manage.service_account else "manage.service_account"
            raise InvalidKeyError(key, "a keeper needs an account and grants of its own. Remove this, or the keeper")
        if (self.tpu.service_account or "").endswith("-compute@developer.gserviceaccount.com"):
            problem = "Compute Engine's default account can usually edit the project, and so the keeper. Remove this"
            raise InvalidKeyError("tpu.service_account", problem)
        if self.keeper.detach and self.job.wait:
            raise InvalidKeyError("keeper.detach", "`pulumi up` cannot both return at once and wait. Remove job.wait")
        if self.keeper.detach and not self.workload:
            raise InvalidKeyError("keeper.detach", "there is no job to start later. Add a workload, or remove this")
