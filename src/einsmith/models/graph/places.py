"""Records where in a model's file something comes from."""

from collections.abc import Callable


class FilePlace(str):
    """Reads as a few words, such as "line 3"; `error` can also show the line, with a caret."""

    error: Callable[[str], ValueError]


def error_in(place: str, message: str) -> ValueError:
    return (
        place.error(message) if isinstance(place, FilePlace) else ValueError(f"{place}: {message}")
    )
