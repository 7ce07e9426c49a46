"""The errors that users are meant to read, and helpers that format their messages."""

from collections.abc import Collection, Sequence


class MMSCAError(Exception):
    """A failure whose message names its cause. The command line prints it without a traceback."""


class DivergedError(MMSCAError):
    """A training's loss or weights are no longer finite."""


class UnexpectedError(MMSCAError):
    """A failure that no check of the input explains, such as a full disk."""


def as_user_error(error: Exception, subject: object) -> MMSCAError:
    """Turn any failure into an `MMSCAError`. The traceback is dropped, because it would keep voxels in memory."""
    if isinstance(error, MMSCAError):
        return type(error)(str(error))
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch has no class for this on a CPU.
        return UnexpectedError(f"{subject} needs more memory than there is. Crop it to the brain, or give it more.")
    return UnexpectedError(f"{subject} failed with {type(error).__name__}: {' '.join(str(error).split())}")


def raise_if_any(problems: Sequence[str], *, advice: str = "") -> None:
    """Report all the problems at once, so that the user can fix them in one go."""
    if problems:
        text = "\n  ".join([f"{len(problems)} problems:", *problems]) if len(problems) > 1 else problems[0]
        raise MMSCAError(f"{text}\n{advice}".strip())


def format_names(names: Collection[str], *, limit: int = 20) -> str:
    return ", ".join(sorted(names)[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
