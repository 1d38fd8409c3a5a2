"""Projects ask whether a weight is one of these. Here none is."""

from torch import Tensor


class QuantizedTensor(Tensor):
    pass


class Float8Tensor(QuantizedTensor):
    pass
