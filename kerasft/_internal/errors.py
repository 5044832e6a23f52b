"""The errors that a user can mend. The command line prints these without a traceback."""

import difflib
import errno
from collections.abc import Iterable, Mapping, Sequence

from kerasft._internal.notices import inert


class InputError(ValueError):
    """A setting, file or model cannot be used as given. The message says what to change.

    Example:
        try:
            model = kerasft.CausalLM.from_preset(folder)
        except kerasft.InputError as error:
            print(error)
    """

    def __str__(self) -> str:
        """A message may quote a file, and a file may hold a terminal's escapes."""
        return inert(super().__str__())


class OutOfMemoryError(InputError):
    """The work would not fit in a device's memory, or did not. The message says what would."""


class SourceError(InputError):
    """The next batch could not be made. The run is saved, and can go on once that is mended."""


class RewardError(SourceError):
    """A reward function has failed."""


class DivergedError(FloatingPointError):
    """Several steps in a row had a loss or gradient that was not finite."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is the runtime's own report of exhausted memory."""
    said = str(error).strip().partition("\n")[0]
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in said or "Out of memory" in said


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns ` Did you mean X?` for the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require_at_least(name: str, value: float | None, minimum: float) -> None:
    """Refuses a number below `minimum`. `None` stands for a default, and passes."""
    try:
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}. Received: {value}.")
    except TypeError:
        raise InputError(f"{name} must be a number. Received: {value!r}.") from None


def require_one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(choices)}. Received: {value!r}.")


def as_whole(name: str, value: float, minimum: int) -> int:
    """Takes a float such as `1e3` too."""
    require_at_least(name, value, minimum)
    if value is None or value % 1:
        raise InputError(f"{name} must be a whole number. Received: {value}.")
    return int(value)


def require_readable(subject: str, version: int, latest: int) -> None:
    """`subject` begins the message, as in `run.yaml is`."""
    if version > latest:
        raise InputError(
            f"{subject} in format {version}, and this kerasft reads up to {latest}. "
            "Upgrade kerasft."
        )


def brief(error: BaseException, limit: int = 300) -> str:
    """Another library's error, on one line."""
    return " ".join(str(error).split())[:limit] or type(error).__name__


def explained(error: OSError) -> str:
    """The system's complaint, with its path and what to do about it."""
    if notes := getattr(error, "__notes__", None):
        fix = " ".join(notes)
    elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = (
            "Choose a path that you may read and write, or change its permissions. "
            "HF_HOME moves the hub's cache, and KERASFT_CACHE kerasft's."
        )
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        fix = "Free some space, or choose a path on another disk."
    else:
        fix = "Check the path, its permissions and free space."
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return inert(f"{cause}. {fix}")


def differences(
    before: Mapping[str, object], now: Mapping[str, object], form: str = "was {}, and is now {}"
) -> str:
    """A line for each key whose value changed."""
    changed = (key for key in {**before, **now} if before.get(key) != now.get(key))
    return "\n".join(f"  {key} {form.format(before.get(key), now.get(key))}" for key in changed)
