"""The errors that reflctrl raises for input it cannot use."""


class ReflctrlError(ValueError):
    """Something the caller can put right. The message is one line that names the cause."""


class ContextExceeded(ReflctrlError):
    """A prompt or a trace is longer than the model can read."""


class TooLittleData(ReflctrlError):
    """The responses hold too few examples of a kind to learn from."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
