"""The bucket, and read access to the data buckets."""

import pulumi
import pulumi_gcp as gcp

from tpustack.components.base import Component, Foundation
from tpustack.components.identity import Identity
from tpustack.config.catalog import region_of
from tpustack.config.stack import BucketConfig
from tpustack.gcp.errors import ApiError, Kind
from tpustack.gcp.storage import Bucket

# Set on the bucket by other means, these would otherwise be undone after a refresh or an import.
_LEFT_TO_THE_USER = (
    "autoclass cors customPlacementConfig defaultEventBasedHold enableObjectRetention encryption hierarchicalNamespace "
    "ipFilter labels lifecycleRules logging requesterPays retentionPolicy rpo softDeletePolicy storageClass versioning "
    "website"
)


class Storage(Component):
    def __init__(self, base: Foundation, identity: Identity) -> None:
        super().__init__("Storage", base)
        name, config = base.plan.bucket, base.config.bucket
        self.url = name and base.cloud.bucket_url(name)
        if name and config:
            made = self._declare(name, config)
            # Checkpoint libraries also read the bucket's own metadata, which no object role allows.
            for label, role in (("objects", "objectAdmin"), ("bucket", "legacyBucketReader")):
                identity.grant(self, gcp.storage.BucketIAMMember, label, f"roles/storage.{role}", made, bucket=name)
        for data in dict.fromkeys(base.config.data):
            identity.grant(
                self, gcp.storage.BucketIAMMember, f"data-{data}", "roles/storage.objectViewer", [], bucket=data
            )
        self.register_outputs({})

    def _declare(self, name: str, config: BucketConfig) -> list[pulumi.Resource]:
        tpu = self.base.config.tpu
        try:
            location = Bucket(self.base.cloud, name).location()
        except ApiError as error:
            # Someone who only uses a bucket may not be allowed to list them, and a new project has none.
            if error.kind is not Kind.API_DISABLED and not (config.existing and error.kind is Kind.PERMISSION):
                raise
            location = None
        home = location or (None if config.existing else tpu.region)
        if far := [zone for zone in tpu.zone if home and region_of(zone) != home]:
            pulumi.warn(
                f"The bucket {name} is in {home}. Workers in {', '.join(far)} pay transfer charges to use it.", self
            )
        if config.existing:
            return []
        options = {
            "retain_on_delete": config.retain,
            "delete_before_replace": False,
            "ignore_changes": ["location", *_LEFT_TO_THE_USER.split()],
            "import_": name if location else None,
        }
        bucket = self.google(
            gcp.storage.Bucket,
            "bucket",
            options,
            name=name,
            location=(location or tpu.region).upper(),
            uniform_bucket_level_access=True,
            public_access_prevention="enforced",
            force_destroy=not config.retain,
        )
        return [bucket]
