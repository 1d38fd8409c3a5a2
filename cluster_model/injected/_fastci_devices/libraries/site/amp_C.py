"""apex's kernels over lists of tensors."""

from _fastci_devices.libraries import multi_tensor, use

multi_tensor_adam = use.noting("apex", multi_tensor.adam)
multi_tensor_l2norm = use.noting("apex", multi_tensor.l2norm)
multi_tensor_scale = use.noting("apex", multi_tensor.scale)
