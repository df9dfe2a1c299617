"""tpustack check"""

from pathlib import Path
from typing import Annotated

import typer

from tpustack.cli.layout import table
from tpustack.cli.options import StackOption
from tpustack.cli.output import complain, print_result, terminal
from tpustack.config.stack_file import read_stack, stack_names
from tpustack.config.tpu import TpuConfig
from tpustack.control.plan import NEVER_FREED, Plan, describe_cost, make_plan
from tpustack.control.queue import count_jobs, list_names
from tpustack.core.apis import COMPUTE
from tpustack.core.durations import format_duration
from tpustack.core.errors import TpustackError
from tpustack.core.files import project_root
from tpustack.environment.frameworks import framework
from tpustack.environment.resolving import resolve_for_worker
from tpustack.project.workspace import TWIN_SUFFIX, selected_stack


def check(
    stack: StackOption = None,
    resolve: Annotated[
        bool, typer.Option("--resolve", help="Also resolve the requirements for a real worker, and build the project.")
    ] = False,
) -> None:
    """Validate a stack offline, and show its hardware, versions and cost. With no stack selected, all of them."""
    root = project_root()
    chosen = stack or selected_stack(root)
    names = [chosen.rpartition("/")[2]] if chosen else stack_names(root)
    if chosen and names[0] not in stack_names(root):  # a rehearsal has the file of its original
        names = [names[0].removesuffix(TWIN_SUFFIX)]
    if not names:
        raise TpustackError("There is no stack file under stacks/. Make one: tpustack init")
    failed = False
    for name in names:
        try:
            _check(root, name, resolve)
        except TpustackError as error:
            complain("error", str(error))
            failed = True
    raise typer.Exit(failed)


def _check(root: Path, name: str, resolve: bool) -> None:
    plan = make_plan(root, read_stack(root, name))
    rows = _describe(plan)
    if resolve and plan.job and plan.tree:
        terminal.status(f"resolving the requirements of {plan.job.name}")
        rows.append(
            ["resolved", resolve_for_worker(plan.job, plan.tree, plan.origin(), plan.stack.config.target == "gcp")]
        )
        terminal.clear()
    print_result(f"Stack {name} is valid.\n{table([['', *row] for row in rows])}")
    if plan.is_never_freed:
        print_result(NEVER_FREED)
    for warning in plan.warnings():
        terminal.warn(warning)


def _describe(plan: Plan) -> list[list[str]]:
    stack, job = plan.stack, plan.job
    tpu, *fallbacks = stack.config.tpu.options
    is_compute, cost = tpu.chosen_api == COMPUTE, describe_cost(tpu)
    rows = [
        ["project", stack.project or terminal.for_stack("not set; run `pulumi config set gcp:project PROJECT`")],
        ["hardware", _shape(tpu)],
        ["capacity", _terms(tpu)],
        [
            "image" if is_compute else "runtime",
            (is_compute and tpu.boot_disk and tpu.boot_disk.image) or tpu.runtime_version,
        ],
        ["cost", f"nothing; on Google Cloud {cost}" if stack.config.target == "local" else cost],
    ]
    for number, option in enumerate(fallbacks, 1):
        rows += [[f"fallback {number}", _shape(option)], ["", _terms(option)], ["", describe_cost(option)]]
    if stack.config.bucket and (stack.project or stack.config.bucket.name):
        rows.append(["bucket", f"gs://{plan.bucket}"])
    for name, dataset in stack.config.datasets.items():
        how = f"disk {dataset.disk}" if dataset.disk else f"{dataset.mode} of {dataset.source}"
        rows.append(["data", f"$TPUSTACK_DATA/{name}: {how}"])
    if keeper := stack.config.keeper:
        rows.append(["keeper", f"every {format_duration(keeper.interval)} in {keeper.region}; {plan.keeper_cost()}"])
    if job and plan.tree:
        size = sum(entry[2] for entry in plan.tree.files.values())
        rows.append(["job", f"{job.name}: {len(plan.tree.files)} files, {size / 1e3:,.0f} kB"])
        if plan.members:
            names = [member.name for member in plan.members]
            rows.append(["sweep", f"{count_jobs(len(names))}: {list_names(names)}"])
        if job.container:
            rows.append(["container", job.container.image or f"built from {job.container.dockerfile}"])
        else:
            pins = framework(job.framework).requirements_for(job, stack.config.target == "gcp") if job.install else []
            rows.append(["versions", ", ".join([f"Python {job.python}", *(pin for pin in pins if pin[0] != "-")])])
    return rows


def _shape(tpu: TpuConfig) -> str:
    hardware = tpu.hardware
    workers = "1 worker" if hardware.hosts == 1 else f"{hardware.hosts} workers"
    shape = f"{tpu.accelerator}: {hardware.chips} chips on {workers}"
    if tpu.slices > 1:
        shape = f"{tpu.slices} x {shape}"
    topology = tpu.topology or hardware.topology
    return f"{shape}, {topology}" if topology else shape


def _terms(tpu: TpuConfig) -> str:
    how = f"{tpu.hardware.machine_type} on Compute Engine" if tpu.chosen_api == COMPUTE else tpu.create
    return f"{tpu.capacity}, {how}, in {' or '.join(tpu.zone)}"
