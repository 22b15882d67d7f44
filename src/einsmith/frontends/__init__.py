"""Users' descriptions of a problem, turned into the IR. Errors point at the place."""
