// Calls into Python. `native.py` registers the functions as operators, so that neither Python's
// headers nor pybind11 are needed, and an exception raised there reaches the caller unchanged.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace fastci {
using namespace c10;
using at::Tensor;

const DispatchKeySet cpu_keys(DispatchKey::CPU);
const DispatchKeySet above_kernels = autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset;

// Set while the simulator itself computes, which the training checks must not take for the program's doing.
inline thread_local bool is_internal;

struct Internal {
  bool was = std::exchange(is_internal, true);
  ~Internal() { is_internal = was; }
};

inline IValue call_python(const std::string& name, Stack arguments) {
  Internal own;
  // What the simulator does to tensors must not show in autograd or in the user's dispatch modes.
  impl::ExcludeDispatchKeyGuard unseen(above_kernels | python_ks);
  auto op = Dispatcher::singleton().findSchemaOrThrow(("_fastci::" + name).c_str(), "");
  op.redispatchBoxed(cpu_keys, &arguments);
  return arguments.empty() ? IValue() : arguments.back();
}

}  // namespace fastci
