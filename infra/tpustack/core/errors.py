"""Expected failures. Each is shown as one message with no traceback."""


class TpustackError(Exception):
    """A failure whose message names the cause and the next step."""


class ConfigError(TpustackError):
    """A stack or workload file that cannot be used."""


class CancelledError(TpustackError):
    """The user interrupted a wait."""


class SliceLostError(TpustackError):
    """The TPU went away while it was in use."""
