"""Calls the kernels of `amp_C`."""

from _fastci_devices.libraries.multi_tensor import MultiTensorApply

multi_tensor_applier = MultiTensorApply(2048 * 32)
