"""What to tell a user who lacks an optional dependency."""


def how_to_install(extra: str) -> str:
    return f"install the `{extra}` extra, with pip install 'einsmith[{extra}]'"
