"""The real machine under the simulation."""
