"""Expected failures. Each is shown as one message with no traceback."""


class TpustackError(Exception):
    """A failure whose message names the cause and the next step."""


class ConfigError(TpustackError):
    """A stack or workload file that cannot be used."""


class CancelledError(TpustackError):
    """The user, or a newer request, interrupted a wait."""


class SliceLostError(TpustackError):
    """The TPU went away while it was in use."""


class NewerFormatError(TpustackError):
    """Something was stored by a later release."""

    def __init__(self, where: str) -> None:
        super().__init__(f"{where} was written by a newer tpustack. Upgrade tpustack.")
