"""The GPU target: devices as data, choosing a schedule, and printing its kernel."""
