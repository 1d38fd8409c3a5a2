// The operators that make a real host wait for its stream, because they bring it a value or a shape.
#pragma once

#include "kernels.h"

namespace fastci {

inline void read_back(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  bool is_copy = op.schema().name() == "aten::copy_";  // (target, source, non_blocking)
  auto& source = arguments[is_copy].toTensor();
  if (source.is_cuda() && (!is_copy || (arguments[0].toTensor().is_cpu() && !arguments[2].toBool())))
    Guard::catch_up(current_streams[source.get_device()]);
  op.redispatchBoxed(keys.remove(DispatchKey::BackendSelect), stack);
}

inline bool watch_read_backs() {
  for (std::string name : {"copy_", "_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"})
    new auto(Dispatcher::singleton().registerImpl({"aten::" + name, ""}, DispatchKey::BackendSelect,
                                                  KernelFunction::makeFromBoxedFunction<read_back>(), {}, nullptr, "fastci"));
  return true;
}

inline void set_ahead(bool is_ahead) {
  static bool once = watch_read_backs();  // a process that never runs ahead does not pay for it
  host_is_ahead = is_ahead;
}

}  // namespace fastci
