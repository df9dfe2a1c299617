"""A Pulumi program of your own: it works out the TPU's settings, and declares it beside its other resources."""

import pulumi

import tpustack

settings = pulumi.Config()
chips = settings.get_int("chips") or 4

training = tpustack.TpuStack(
    "training",
    {
        "target": settings.get("target") or "gcp",
        "tpu": {"accelerator": f"v5e-{chips}", "zone": "us-west4-a", "capacity": "spot"},
        "bucket": {},
        "workload": "./job",
        "job": {"wait": True, "env": {"BATCH_SIZE": 128 * chips}},
    },
)

pulumi.export("results", training.outputs["bucket"])
pulumi.export("status", training.outputs["job"]["status"])
