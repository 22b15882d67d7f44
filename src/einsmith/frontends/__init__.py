"""Turns a user's description of a problem into the IR. Errors point at the place."""
