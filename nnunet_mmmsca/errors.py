"""The error that users are meant to read."""

from collections.abc import Collection, Sequence


class MMSCAError(Exception):
    """A failure whose message names its cause. The command line prints it without a traceback."""


class DivergedError(MMSCAError):
    """A training's loss or weights are no longer finite."""


def raise_if_any(problems: Sequence[str], *, advice: str = "") -> None:
    """Report all the problems at once, so that the user can fix them in one go."""
    if problems:
        text = "\n  ".join([f"{len(problems)} problems:", *problems]) if len(problems) > 1 else problems[0]
        raise MMSCAError(f"{text}\n{advice}".strip())


def listed(names: Collection[str], *, most: int = 20) -> str:
    return ", ".join(sorted(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
