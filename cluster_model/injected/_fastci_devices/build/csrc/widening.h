// Gives a kernel a type that only CUDA has, by computing in a wider one that the CPU has.
#pragma once

#include "running.h"

namespace fastci {

inline bool is_half(ScalarType type) { return type == kHalf || type == kBFloat16; }

inline ScalarType wider(ScalarType type) {
  return isComplexType(type) ? kComplexFloat : isFloatingType(type) ? kFloat : kDouble;
}

inline void check_fits_double(const OperatorHandle& op, const Tensor& tensor, const Tensor& wide) {
  if (tensor.scalar_type() != kLong && tensor.scalar_type() != kUInt64) return;
  TORCH_CHECK_NOT_IMPLEMENTED(wide.abs().lt(0x1p53).all().item<bool>(), "This needs a real GPU: ", op.schema().name(),
                              " is simulated only for integers below 2**53");
}

// On the CPU's tensors. New results keep the wide type, and what the kernel wrote is copied back.
inline void run_widened(const OperatorHandle& op, Stack* stack,
                        function_ref<ScalarType(const Argument&, ScalarType)> type_for) {
  std::vector<std::pair<Tensor, Tensor>> written;
  auto value = arguments_of(op, stack);
  for (auto& argument : op.schema().arguments()) {
    if (argument.name() == "dtype" && !value->isNone()) *value = type_for(argument, value->toScalarType());
    map_tensors(*value++, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      auto wide = tensor.to(type_for(argument, tensor.scalar_type()));
      if (wide.is_same(tensor)) return tensor;
      if (!argument.is_out()) check_fits_double(op, tensor, wide);
      if (is_written(argument)) written.emplace_back(tensor, wide);
      return wide;
    });
  }
  op.redispatchBoxed(cpu_keys, stack);
  for (auto& [tensor, wide] : written) {
    tensor.resize_(wide.sizes()).copy_(wide);
    for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); result++)
      if (result->isTensor() && result->toTensor().is_same(wide)) *result = tensor;
  }
}

}  // namespace fastci
