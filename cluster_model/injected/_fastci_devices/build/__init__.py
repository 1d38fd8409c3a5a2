"""Compiles `csrc` against the project's torch, and loads the result."""
