"""Runs tests. `pool` owns the processes; `collect` and `run` take options and return results."""
