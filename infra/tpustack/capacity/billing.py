"""What a node or request that the API describes costs."""

import math

from tpustack.config import catalog
from tpustack.gcp.tpu import Request, Resource


def hourly_cost(resource: Resource) -> float | None:
    """For a request, once it is granted."""
    node = resource.node_body
    if shape := node.get("acceleratorConfig"):
        family = next((name for name, known in catalog.GENERATIONS.items() if known.api_type == shape.get("type")), "")
        hardware = catalog.Accelerator(
            node.get("acceleratorType", ""), family, math.prod(map(int, shape["topology"].split("x"))), 0, 0, ""
        )
    elif node.get("acceleratorType") in catalog.accelerators():
        hardware = catalog.accelerator(node["acceleratorType"])
    else:
        return None
    scheduling = node.get("schedulingConfig", {})
    cost = hardware.hourly_cost(
        resource.zone, bool("spot" in resource.body or scheduling.get("spot") or scheduling.get("preemptible"))
    )
    return cost and round(cost * (len(resource.node_names) if isinstance(resource, Request) else 1), 2)
