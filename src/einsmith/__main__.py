"""The command's entry point."""

import sys


def main() -> None:
    """A script starts before the other commands load, since it may set up NumPy's threads first."""
    command, *arguments = sys.argv[1:] or [""]
    if command == "accelerate" and arguments and arguments[0] != "--help":
        from einsmith.integrations.switch.script import run_script

        run_script(arguments)
    else:
        from einsmith.cli import main as commands

        commands.main()


if __name__ == "__main__":
    main()
