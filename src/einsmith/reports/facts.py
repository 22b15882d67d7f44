"""Defines the type of a report's data, which `--json` prints."""

from typing import Any

Facts = dict[str, Any]
