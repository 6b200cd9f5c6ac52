"""The errors that ntkit raises, and the phrases that their messages share."""

from collections.abc import Collection


class NTKError(Exception):
    """Every error that ntkit raises. Each is also a ValueError, TypeError or MemoryError."""


class NTKValueError(NTKError, ValueError):
    pass


class NTKTypeError(NTKError, TypeError):
    pass


class NTKMemoryError(NTKError, MemoryError):
    pass


def require_choice(caller: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise NTKValueError(f"{caller}: {name} must be one of {listed}, not {value!r}.")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
