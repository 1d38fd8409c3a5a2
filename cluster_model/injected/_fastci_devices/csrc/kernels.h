// Gives every operator a CUDA kernel that runs the CPU's.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>

#include "call.h"

namespace fastci {

template <class F>
void map_tensors(IValue& value, const F& change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
      if (list.get(i).isTensor()) list.set(i, change(list.get(i).toTensor()));
    value = list;
  }
}

inline IValue* arguments_of(const OperatorHandle& op, Stack* stack) {
  return stack->data() + stack->size() - op.schema().arguments().size();
}

inline bool may_mix_devices(const std::string& name) {
  for (auto prefix : {"aten::copy_", "aten::index_put", "aten::_index_put", "aten::_foreach_", "aten::_fused_",
                      "aten::_ctc_loss"})
    if (name.starts_with(prefix)) return true;
  return name == "aten::index";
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

inline void run_on(DispatchKeySet keys, const OperatorHandle& op, Stack* stack) {
  auto& schema = op.schema();
  Call call;
  IValue *value = arguments_of(op, stack), *generator = nullptr;
  for (auto& argument : schema.arguments()) {
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    map_tensors(*value, [&](const Tensor& tensor) { return call.lower(tensor, writes); });
    if (value->isDevice() && value->toDevice().is_cuda()) {
      call.device = gpu(value->toDevice().index());
      *value = Device(kCPU);
    }
    if (argument.name() == "generator") generator = value;
    value++;
  }
  if (!call.device) call.device = gpu();
  TORCH_CHECK(!call.other || may_mix_devices(schema.name()),
              "Expected all tensors to be on the same device, but found at least two devices, ", *call.device,
              " and ", *call.other, "!");
  DeviceGuard on_device(*call.device);
  note_use(*call.device);
  try {
    std::optional<DeviceRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace(generator);
    impl::ExcludeDispatchKeyGuard plain(above_kernels);
    op.redispatchBoxed(keys, stack);
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate memory") == std::string::npos,
                     "CUDA out of memory. The host of this simulated GPU has too little: ", error.msg());
    throw;
  }
  call.write_back();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++)
    map_tensors(*result, [&](const Tensor& tensor) { return call.lift(tensor); });
}

inline void run_on_cpu(const OperatorHandle& op, Stack* stack) { run_on(cpu_keys, op, stack); }

inline void run_sparse_on_cpu(const OperatorHandle& op, Stack* stack) {
  run_on(DispatchKeySet(DispatchKey::SparseCPU), op, stack);
}

inline void refuse(const OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "This needs a real GPU: ", op.schema().name(), " has no CPU kernel to simulate it");
}

// Views, set_ and resize_ touch only metadata and the allocator: their CPU kernels fit as they are.
inline void run_as_is(const OperatorHandle& op, Stack* stack) {
  OptionalDeviceGuard on_device(at::device_of(arguments_of(op, stack)->toTensor()));
  op.redispatchBoxed(cpu_keys, stack);
}

// Only CUDA's softmax reads half and writes float, which autocast relies on: (self, dim, half_to_float).
inline void softmax(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  if (arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(kFloat);
    arguments[2] = false;
  }
  run_on_cpu(op, stack);
}

// (grad_output, output, dim, input_dtype)
inline void softmax_backward(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto wanted = std::exchange(arguments[3], arguments[0].toTensor().scalar_type()).toScalarType();
  run_on_cpu(op, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

// Operators such as _fused_rms_norm have a CUDA-only backward. Take the generic route, as the CPU does.
inline void decompose(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

// Unmasked float attention takes the CPU's fused kernel: like a GPU's, it keeps no matrix of scores.
// Modes and subclasses have no rules for that kernel, so they see the generic route.
// (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
inline void attend(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto& query = arguments[0].toTensor();
  auto is_plain = [&](const IValue& value) {
    auto& each = value.toTensor();
    return !at::isTensorSubclassLike(each) && !each.is_nested() && !each._fw_grad(0).defined() &&
           each.scalar_type() == kFloat && each.dim() == 4 && each.numel() && each.stride(3) == 1 &&
           each.device() == query.device() && each.sizes() == query.sizes();
  };
  if (!at::globalContext().userEnabledFlashSDP() || !arguments[3].isNone() || arguments[4].toDouble() ||
      !std::all_of(arguments, arguments + 3, is_plain))
    return decompose(op, stack);
  auto [result, _] = at::_scaled_dot_product_flash_attention_for_cpu(
      query, arguments[1].toTensor(), arguments[2].toTensor(), 0, arguments[5].toBool(), {},
      arguments[6].toOptional<double>());
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(std::move(result));
}

// A CUDA wheel's fused _foreach_ kernels give way to the loop, which checks each pair's devices.
inline void loop_over_tensors(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
}

inline void do_nothing(const OperatorHandle& op, Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
}

inline void run_on_cpu_or_refuse(const OperatorHandle& op, Stack* stack) {
  op.hasComputedKernelForDispatchKey(DispatchKey::CPU) ? run_on_cpu(op, stack) : refuse(op, stack);
}

template <KernelFunction::BoxedKernelFunction* function>
KernelFunction boxed() {
  return KernelFunction::makeFromBoxedFunction<function>();
}

// None for an operator whose generic kernel is good on any device.
inline std::optional<KernelFunction> stand_in_for(const OperatorHandle& op) {
  auto& [name, overload] = op.operator_name();
  if (name == "aten::record_stream") return boxed<do_nothing>();
  // Generic, but they pick a device's code by themselves.
  if (name == "aten::copy_" || name == "aten::convolution_backward") return boxed<run_on_cpu>();
  bool on_cpu = op.hasKernelForDispatchKey(DispatchKey::CPU);
  if (!on_cpu && !op.hasKernelForDispatchKey(DispatchKey::CUDA)) return std::nullopt;
  if (!on_cpu && name.starts_with("aten::_foreach_") && op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd))
    return boxed<loop_over_tensors>();
  if (overload.empty() && (name == "aten::_softmax" || name == "aten::_log_softmax")) return boxed<softmax>();
  if (overload.empty() && (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data"))
    return boxed<softmax_backward>();
  auto& returns = op.schema().returns();
  bool is_view = returns.size() == 1 && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  if (is_view || name == "aten::resize_" || name == "aten::is_set_to" || (name == "aten::set_" && !overload.empty()))
    return boxed<run_as_is>();
  return on_cpu ? boxed<run_on_cpu>() : boxed<run_on_cpu_or_refuse>();
}

// The newest registration for a key wins, also over a CUDA wheel's own. Leaking a handle keeps it.
inline void take_over_kernels() {
  auto& dispatcher = Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;  // c10d:: must keep its CUDA kernels
    auto op = dispatcher.findSchema(name);
    if (!op) continue;
    auto put = [&](DispatchKey key, KernelFunction kernel) {
      new auto(dispatcher.registerImpl(name, key, std::move(kernel), {}, nullptr, "fastci"));
    };
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) put(DispatchKey::SparseCUDA, boxed<run_sparse_on_cpu>());
    if (name.name == "aten::scaled_dot_product_attention") {
      for (auto key : {DispatchKey::AutogradCUDA, DispatchKey::CUDA}) put(key, boxed<attend>());
      continue;
    }
    auto kernel = stand_in_for(*op);
    if (!kernel) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
        !op->hasKernelForDispatchKey(DispatchKey::CPU)) {
      kernel = boxed<decompose>();
      put(DispatchKey::AutogradCUDA, *kernel);
    }
    put(DispatchKey::CUDA, *kernel);
  }
  // For the CPU kernels of extensions that are loaded later.
  new auto(dispatcher.registerFallback(DispatchKey::CUDA, boxed<run_on_cpu_or_refuse>(), "fastci"));
  new auto(dispatcher.registerFallback(DispatchKey::SparseCsrCUDA, boxed<refuse>(), "fastci"));
}

}  // namespace fastci
