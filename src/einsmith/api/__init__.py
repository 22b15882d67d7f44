"""The public functions. Each hands its call to an adapter or the runtime."""
