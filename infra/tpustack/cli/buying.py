"""Says what a slice will cost before a command has the keeper buy one."""

from tpustack.cli.output import agrees, terminal
from tpustack.core.durations import format_duration
from tpustack.core.errors import TpustackError
from tpustack.project.queue_access import QueueAccess
from tpustack.project.session import Session


def confirm_purchase(session: Session, access: QueueAccess, ask: bool) -> None:
    tpu, limits = session.slice_spec().tpu, access.declared().limits_for_a_queue
    price = "an unknown price" if tpu.hourly_cost is None else f"about ${tpu.hourly_cost:,.2f} per hour"
    hardware = tpu.accelerator if tpu.slices == 1 else f"{tpu.slices} x {tpu.accelerator}"
    if tpu.fallback:
        price += ", or a fallback that `tpustack check` prices"
    if session.deployment.target == "local":
        price += " (this rehearsal is free)"
    later = f"{format_duration(limits.idle)} after" if limits.idle is not None else "when"
    terminal.note(
        f"The stack has no slice, so the keeper buys a {hardware} ({tpu.capacity}) at {price}. "
        f"It is freed {later} the queue has ended."
    )
    if ask and not agrees("Buy it?"):
        raise TpustackError("Nothing was changed, and nothing is bought.")
