"""Receives the messages of all processes, and passes each to its world."""
