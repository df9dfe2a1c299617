"""tpustack jobs"""

import json
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from tpustack.cli import job_table
from tpustack.cli.options import OfOption, ProjectOption, StackOption
from tpustack.cli.output import print_result, print_table, terminal
from tpustack.cli.sources import Source, open_source
from tpustack.config.document import suggestion
from tpustack.config.stack_file import read_stack
from tpustack.control.job_history import Facts, accounts_of, totals_of
from tpustack.core.errors import ConfigError, TpustackError
from tpustack.core.sizes import format_bytes
from tpustack.project.job_facts import bucket_size, facts_in_bucket, facts_of_owner, facts_on_workers
from tpustack.project.workspace import Workspace
from tpustack.store.records import Records


def jobs(
    name: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="One job's timeline, or the jobs that match a pattern.")
    ] = None,
    stack: StackOption = None,
    sort: Annotated[
        str | None, typer.Option(metavar="KEY", help="A column, a metric or a variable. -KEY puts the highest first.")
    ] = None,
    size: Annotated[bool, typer.Option("--size", help="Add up all of the bucket, however long it takes.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="A list with one object per job.")] = False,
    of: OfOption = None,
    project: ProjectOption = None,
) -> None:
    """List the jobs that wait, run and have run, with their time, cost and metrics. It works after `destroy` too."""
    facts, records = _gather(open_source(stack, of, project, cached=False))
    everything = accounts_of(facts)
    accounts = [each for each in everything if name is None or fnmatchcase(each.job.name, name)]
    if name is not None and not accounts:
        raise TpustackError(f"No job matches {name}. {suggestion(name, [each.job.name for each in everything][-50:])}")
    if sort is not None:
        accounts = job_table.sort(accounts, sort)
    terminal.clear()
    if as_json:
        print(json.dumps([job_table.as_json(account) for account in accounts]))
    elif accounts and accounts[0].job.name == name:
        print_result(job_table.timeline(accounts[0]))
    else:
        if accounts:
            print_table(job_table.table_rows(accounts, first_metric=sort and sort.removeprefix("-")))
        else:
            print_result("No job has been launched yet.")
        if name is None:
            print_result(f"\n{job_table.describe_totals(totals_of(facts))}{_describe_size(records, size)}")
    if facts.is_held and any(job.queued for job in facts.results.unfinished(facts.desired.jobs)):
        terminal.note("The queue is held. `tpustack resume` goes on with it.")


def _gather(source: Source) -> tuple[Facts, Records | None]:
    if source.owner:
        return facts_of_owner(source.owner), source.owner.records
    assert source.workspace
    price = _price_of(source.workspace)
    if source.session and not source.session.handle.records:
        return facts_on_workers(source.session, price), None
    records = source.records()
    if not records:
        raise TpustackError(f"{source.absence} The history outlives a slice only with a bucket.")
    return facts_in_bucket(records, source.session, price), records


def _price_of(workspace: Workspace) -> float | None:
    try:
        return read_stack(workspace.root, workspace.name).config.tpu.price
    except ConfigError:  # a stack file that is being edited, or is in the user's own program, hides no history
        return None


def _describe_size(records: Records | None, count_all: bool) -> str:
    if not records:
        return ""
    size = bucket_size(records, count_all)
    amount = format_bytes(size.bytes)
    held = amount if size.is_whole else f"at least {amount}; --size counts all of it"
    return f" gs://{records.bucket.name} holds {held}."
