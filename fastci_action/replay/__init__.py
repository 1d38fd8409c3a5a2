"""Runs FastCI beside the full suite on past commits. docs/replay.md gives the method."""
