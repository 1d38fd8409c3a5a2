"""apex's fused optimisers."""

from _fastci_devices.libraries import optimizers


class FusedAdam(optimizers.FusedAdam):
    library = "apex"


class FusedSGD(optimizers.FusedSGD):
    library = "apex"
