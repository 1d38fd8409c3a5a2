"""Transformer Engine's fused optimisers, and its kernels over lists of tensors."""

from _fastci_devices.libraries import multi_tensor, optimizers, use

_LIBRARY = "transformer-engine"
multi_tensor_applier = multi_tensor.MultiTensorApply(2048 * 32)
multi_tensor_adam = use.noting(_LIBRARY, multi_tensor.adam)
multi_tensor_l2norm = use.noting(_LIBRARY, multi_tensor.l2norm)
multi_tensor_scale = multi_tensor_scale_tensor = use.noting(_LIBRARY, multi_tensor.scale)


class FusedAdam(optimizers.FusedAdam):
    library = _LIBRARY


class FusedSGD(optimizers.FusedSGD):
    library = _LIBRARY
