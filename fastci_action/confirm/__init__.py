"""Checks a first result before it counts: at full size, in pytest's order, and without GPUs."""
