"""Describes the interpreter and the source. It runs in processes of its own, never in a test's."""
