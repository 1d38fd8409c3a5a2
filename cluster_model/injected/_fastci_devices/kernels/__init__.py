"""Kernels that torch has only for GPUs."""
