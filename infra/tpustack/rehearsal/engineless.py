"""A rehearsal for a machine that has no Pulumi CLI: the same slice and hooks, called directly."""

from tpustack.capacity.access import describe_pod
from tpustack.capacity.acquire import Acquisition
from tpustack.capacity.spec import SliceSpec
from tpustack.cli.logs import follow_to_end
from tpustack.cli.output import terminal
from tpustack.control.plan import Plan
from tpustack.environment.job import secret_values
from tpustack.gcp.tpu import TpuApi
from tpustack.hooks.context import JobContext
from tpustack.hooks.launch import LaunchOptions, launch
from tpustack.hooks.lines import Sink
from tpustack.hooks.setup import prepare_slice
from tpustack.provider.claim import new_identity
from tpustack.provider.pods import watched_pod
from tpustack.rehearsal.client import Rehearsal
from tpustack.store.records import Policy


def train_without_engine(plan: Plan, rehearsal: Rehearsal, sink: Sink) -> int:
    config, identity = plan.stack.config, new_identity()
    cloud = rehearsal.cloud(plan.stack.required_project())
    api, tpu = TpuApi(cloud, terminal), config.tpu.model_copy(update={"create": "queued"})
    spec = SliceSpec(stack=plan.stack.name, tpu=tpu, network=config.network, policy=Policy(), **identity)
    info = describe_pod(api, Acquisition(api, spec).queue(tpu.zone), "internal", cloud.ssh_user, tpu.accelerator)
    with watched_pod(cloud, info, identity["private_key"], terminal) as pod:
        pod.connect()
        prepare_slice(pod, None, spec.policy)
        if not (plan.job and plan.tree):
            return 0
        # One folder for all workers, as a bucket would be: checkpoint libraries need that.
        output = {"TPUSTACK_OUTPUT": str(rehearsal.folder / "buckets" / "output")}
        job = plan.job.model_copy(update={"variables": plan.job.variables | output})
        repository = cloud.repository_url(tpu.region, "images")
        context = JobContext(pod, cloud, None, job, plan.tree, secret_values(job.secrets, {}), repository)
        context.inspect()
        record = launch(context, LaunchOptions("run", config.job.stall_limit, {}))
        return follow_to_end(pod, pod.workers, record.name, record.attempt, sink)
