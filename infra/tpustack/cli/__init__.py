"""Entry point: the `tpustack` command. Each command imports what it needs when it runs, to start quickly."""

import gc
import io
import os
import sys

import typer

from tpustack.cli import check, doctor, exec, init, logs, orphans, rehearse, run, ssh, status, stop, transfer, watch
from tpustack.core.errors import TpustackError

app = typer.Typer(
    help="Train on Google Cloud TPUs. `pulumi up` and `pulumi destroy` buy and free the slice; these do the rest.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    init.init,
    check.check,
    doctor.doctor,
    rehearse.rehearse,
    run.run,
    stop.stop,
    status.status,
    logs.logs,
    exec.exec_,
    ssh.ssh,
    transfer.push,
    transfer.fetch,
    watch.watch,
    orphans.orphans,
):
    app.command(command.__name__.rstrip("_"), context_settings={"allow_extra_args": command is ssh.ssh})(command)


def _belongs_to_pulumi(context: typer.Context) -> None:
    raise TpustackError(f"That is Pulumi's own command. Run `pulumi {context.info_name}`.")


for verb in ("up", "preview", "refresh", "destroy"):
    anything = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(verb, hidden=True, context_settings=anything)(_belongs_to_pulumi)


def main() -> None:
    gc.set_threshold(50_000)  # the default spends a tenth of a short command on collecting during imports
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks is no reason to fail
    code = 0
    try:
        app()
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
    except TpustackError as error:
        from tpustack.cli.output import complain

        complain("error", str(error))
        code = 1
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)  # an orderly exit would wait for a thread per worker
