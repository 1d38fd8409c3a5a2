// Runs an operator that was called with CUDA tensors on the CPU.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/util/FunctionRef.h>

#include "watch.h"

namespace fastci {

using Kernel = void(const OperatorHandle&, Stack*);

// Set while an operator runs that Inductor would have generated a kernel for. Those take more than ATen's.
inline thread_local bool is_generated;

// `checks.h` has what indexing allows.
inline bool may_mix_devices(const std::string& name) {
  for (auto prefix : {"aten::copy_", "aten::_index_put", "aten::_foreach_", "aten::_ctc_loss"})
    if (name.starts_with(prefix)) return true;
  return name == "aten::index";
}

inline void check_same_device(Device one, Device other) {
  TORCH_CHECK(one == other, "Expected all tensors to be on the same device, but found at least two devices, ", one,
              " and ", other, "!");
}

// While it lives, a random kernel draws on the device's generator and leaves the CPU's as it was.
class DeviceRandomness {
 public:
  explicit DeviceRandomness(IValue* generator) {
    auto rng = generator && generator->isGenerator() ? generator->toGenerator() : default_rngs.at(current);
    TORCH_CHECK(rng.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    auto seed = rng.get<Rng>()->next_seed();
    if (generator) {
      *generator = at::detail::createCPUGenerator(seed);
    } else {  // dropout takes no generator
      saved_ = host()->engine();
      host()->set_engine(at::mt19937(seed));
    }
  }
  ~DeviceRandomness() {
    if (saved_) host()->set_engine(*saved_);
  }

 private:
  static at::CPUGeneratorImpl* host() { return at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>(); }
  std::optional<at::mt19937> saved_;
};

// `compute` finds the CPU's tensors on the stack, and leaves its results there.
inline void run_lowered(const OperatorHandle& op, Stack* stack, function_ref<void()> compute) {
  auto& schema = op.schema();
  Call call;
  std::optional<Watch> watch;
  if (is_watched()) watch.emplace(op, stack);
  else if (graph_is_captured && !is_internal) Watch(op, stack);  // which refuses a wait of the host
  IValue *value = arguments_of(op, stack), *generator = nullptr;
  for (auto& argument : schema.arguments()) {
    map_tensors(*value, [&](const Tensor& tensor) { return call.lower(tensor, is_written(argument)); });
    if (value->isDevice() && value->toDevice().is_cuda()) {
      call.device = gpu(value->toDevice().index());
      *value = Device(kCPU);
    }
    if (argument.name() == "generator") generator = value;
    value++;
  }
  if (!call.device) call.device = gpu();
  if (call.other && !may_mix_devices(schema.name())) check_same_device(*call.device, *call.other);
  DeviceGuard on_device(*call.device);
  note_use(*call.device);
  try {
    std::optional<DeviceRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace(generator);
    impl::ExcludeDispatchKeyGuard plain(above_kernels);
    Internal within_kernel;
    if (watch) watch->follow_garbage(stack, call, compute);
    compute();
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate memory") == std::string::npos,
                     "CUDA out of memory. The host of this simulated GPU has too little: ", error.msg());
    throw;
  }
  call.write_back();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++)
    map_tensors(*result, [&](const Tensor& tensor) { return call.lift(tensor); });
  if (watch) watch->finish(stack, *call.device);
}

inline void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  run_lowered(op, stack, [&] { op.redispatchBoxed(cpu_keys, stack); });
}

}  // namespace fastci
