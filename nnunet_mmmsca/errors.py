"""The error that users are meant to read."""

from collections.abc import Sequence


class MMSCAError(Exception):
    """A failure whose message names its cause. The command line prints it without a traceback."""


def raise_if_any(problems: Sequence[str]) -> None:
    """Report all the problems at once, so that the user can fix them in one go."""
    if len(problems) == 1:
        raise MMSCAError(problems[0])
    if problems:
        raise MMSCAError("\n  ".join([f"{len(problems)} problems:", *problems]))
