"""Running programs, which index notation and convolutions become, on any device."""
