"""The errors that reach a user as a message, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MOST_CHOICES_LISTED = 18


class InputError(ValueError):
    """A file, name or setting is wrong. The message gives the cause and, where known, the fix."""


class RunError(RuntimeError):
    """The input was fine, but the work cannot go on: a full disk, a lost process, a diverged loss."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """An error for a name outside `choices`, which suggests the nearest one."""
    options = list(choices)
    message = f"unknown {kind} {str(name)[:200]!r}."
    if nearest := get_close_matches(str(name)[:200], options, n=1):
        message += f" Did you mean {nearest[0]!r}?"
    if len(options) <= _MOST_CHOICES_LISTED:
        message += f" Choose from: {', '.join(options)}."
    return InputError(message)


@contextmanager
def blame(where: str) -> Iterator[None]:
    """Say where in the input an error lies. A wrong shape anywhere in a foreign file ends up here."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except KeyError as error:
        raise InputError(f"{where}: the entry {error} is missing.") from error
    except RecursionError as error:
        raise InputError(f"{where}: it is nested too deeply.") from error
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise InputError(f"{where}: it does not follow the format ({error}).") from error
