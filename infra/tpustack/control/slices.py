"""Gets a stack its slice and gives it back, in step with whoever else may be buying for the same owner."""

from collections.abc import Callable
from dataclasses import replace

from tpustack.capacity.backend import Order, SliceStatus
from tpustack.capacity.purchase import Buyer, Purchase
from tpustack.control.handle import StackHandle
from tpustack.core.errors import CancelledError, TpustackError
from tpustack.core.records import Desired, Intent, Limits
from tpustack.store.desired import change_desired
from tpustack.store.lease import Lease

_BUCKET_WAIT = 20  # a bucket that is down must not keep a TPU billing


def declare_slice(handle: StackHandle, order: Order, limits: Limits, declared: str | None, is_new: bool) -> None:
    """Record which slice `pulumi up` wants, and let buying go on.

    `declared` is the digest of the job that it is for. `is_new` says that the slice is not the one in state.
    """

    def declare(desired: Desired) -> Desired:
        desired = replace(desired, limits=limits, hardware=order.hardware, buying_suspended=False)
        if is_new:  # it may release itself before the job is submitted, and must not be bought again for that job
            desired = replace(desired, declared=declared)
        # A `watch` that found the stack on hold would cancel the request that `up` is about to wait for.
        if desired.intent is Intent.GO or (desired.intent is Intent.HOLD and is_new):
            return replace(desired, intent=Intent.RUN, jobs=[])
        return desired

    if handle.records:
        change_desired(handle.records, declare, handle.read_desired())


def forget_release(handle: StackHandle) -> None:
    """Let a slice be bought for new work. The old jobs go first, or a `watch` would buy one for them."""
    assert handle.records
    change_desired(handle.records, lambda desired: replace(desired, jobs=[]), handle.read_desired())
    handle.records.forget_release()


def new_buyer(handle: StackHandle, order: Order) -> Buyer:
    """Return the buyer of a person's own command, which starts afresh and replaces a slice that does not fit."""
    guard = Lease(handle.records).take if handle.records else None
    return Buyer(handle.backend, order, Purchase(), may_replace=True, guard=guard)


def buy(handle: StackHandle, buyer: Buyer) -> SliceStatus:
    """Repeat the buyer's step until the slice is ready. The buyer has the deadlines."""
    while not (ready := buyer.step()):
        handle.progress.sleep(handle.cloud.timing.poll)
    return ready


def suspend_buying(handle: StackHandle) -> None:
    """Stop every other process from buying. The jobs are kept, since this may be a hardware edit."""
    _forbid_buying(handle, lambda desired: replace(desired, buying_suspended=True))


def mark_destroyed(handle: StackHandle) -> None:
    _forbid_buying(handle, lambda desired: replace(desired, intent=Intent.GO, jobs=[]))


def _forbid_buying(handle: StackHandle, change: Callable[[Desired], Desired]) -> None:
    """Write the change, then wait out a step that began before it."""
    brief = replace(handle, cloud=handle.cloud.retrying_for(_BUCKET_WAIT))
    if not brief.records:
        return
    try:
        known = brief.read_desired()
        if known.record:  # with none, nobody has anything to buy for
            change_desired(brief.records, change, known)
            Lease(brief.records).wait_out()
    except CancelledError:
        raise
    except TpustackError as error:
        handle.progress.warn(
            f"The bucket could not be told, so end any `tpustack watch` of this stack yourself. {error}"
        )
