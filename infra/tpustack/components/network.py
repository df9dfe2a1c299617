"""Firewall rules and Cloud NAT. The network itself is never ours."""

from typing import Any

import pulumi
import pulumi_gcp as gcp

from tpustack.capacity.access import ssh_sources_to_add
from tpustack.components.base import Component, Foundation


class Network(Component):
    def __init__(self, base: Foundation) -> None:
        super().__init__("Network", base)
        config, tpu = base.config.network, base.config.tpu
        self._tag = base.named(lambda names: names.tag)
        self._path = config.network_path(base.cloud.project)
        self._host = self._path.split("/")[1]
        if base.config.manage.firewall and tpu.create != "existing":
            # All TCP: the frameworks' ports are many, and change between versions.
            self._rule("workers", allows=[{"protocol": "tcp"}], source_tags=[self._tag])
            if sources := ssh_sources_to_add(config):
                self._rule("ssh", allows=[{"protocol": "tcp", "ports": ["22"]}], source_ranges=sources)
        if config.nat:
            self._nat(tpu.region, config.subnetwork_path(base.cloud.project, tpu.region))
        self.register_outputs({})

    def _rule(self, purpose: str, **traffic: Any) -> None:
        self.google(
            gcp.compute.Firewall,
            f"firewall-{purpose}",
            name=pulumi.Output.concat(self._tag, f"-{purpose}"),
            project=self._host,
            network=self._path,
            direction="INGRESS",
            target_tags=[self._tag],
            **traffic,
        )

    def _nat(self, region: str, subnetwork: str) -> None:
        where: dict[str, Any] = {"name": self._tag, "project": self._host, "region": region}
        router = self.google(gcp.compute.Router, "router", network=self._path, **where)
        self.google(
            gcp.compute.RouterNat,
            "nat",
            router=router.name,
            nat_ip_allocate_option="AUTO_ONLY",
            source_subnetwork_ip_ranges_to_nat="LIST_OF_SUBNETWORKS",
            subnetworks=[{"name": subnetwork, "source_ip_ranges_to_nats": ["ALL_IP_RANGES"]}],
            **where,
        )
