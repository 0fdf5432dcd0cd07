"""The exception for invalid user input, and spelling suggestions for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid settings, data or paths, which the user can correct.

    The message names the cause and, where there is one, the remedy. The command line prints it
    without a traceback and exits with status 2.
    """


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for `name`, or lists all valid names."""
    choices = list(valid_names)
    matches = get_close_matches(name, choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."
