"""Compiles decision trees. They have no ranges to calibrate: only their input and their leaves."""
