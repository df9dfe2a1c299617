"""The Artifact Registry repository for built images."""

import pulumi
import pulumi_gcp as gcp

from tpustack.components.base import Component, Foundation
from tpustack.components.identity import Identity


class Registry(Component):
    def __init__(self, base: Foundation, identity: Identity) -> None:
        super().__init__("Registry", base)
        self.url: pulumi.Output[str] | None = None
        self.made: list[pulumi.Resource] = []
        if config := base.config.registry:
            region = base.config.tpu.region
            name = base.named(lambda names: base.plan.repository(names.owner) or "")
            self.url = name.apply(lambda known: base.cloud.repository_url(region, known))
            if not config.existing:
                options = {"retain_on_delete": config.retain}
                kind = gcp.artifactregistry.Repository
                self.made = [
                    self.google(kind, "repository", options, repository_id=name, location=region, format="DOCKER")
                ]
            member = gcp.artifactregistry.RepositoryIamMember
            identity.grant(
                self, member, "pull", "roles/artifactregistry.reader", self.made, repository=name, location=region
            )
        self.register_outputs({})
