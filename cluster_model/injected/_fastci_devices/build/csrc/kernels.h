// Gives every operator a CUDA kernel that runs the CPU's.
#pragma once

#include <ATen/ops/convolution.h>

#include "attention.h"
#include "checks.h"
#include "rules.h"

namespace fastci {

inline void run_sparse_on_cpu(const OperatorHandle& op, Stack* stack) {
  run_lowered(op, stack, [&] { op.redispatchBoxed(DispatchKeySet(DispatchKey::SparseCPU), stack); });
}

inline void refuse(const OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "This needs a real GPU: ", op.schema().name(), " has no CPU kernel to simulate it");
}

// Views, set_ and resize_ touch only metadata and the allocator: their CPU kernels fit as they are.
inline void run_as_is(const OperatorHandle& op, Stack* stack) {
  OptionalDeviceGuard on_device(at::device_of(arguments_of(op, stack)->toTensor()));
  op.redispatchBoxed(cpu_keys, stack);
}

inline void resize(const OperatorHandle& op, Stack* stack) {
  auto storage = arguments_of(op, stack)->toTensor().storage();
  auto before = storage.nbytes();
  run_as_is(op, stack);
  leave_undefined(*storage.unsafeGetStorageImpl(), before);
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

// A GPU's batch of halves may have float statistics beside half weights. The CPU wants all of one type.
inline void batch_norm(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto is_float = [](const IValue& value) { return value.isTensor() && value.toTensor().dtype() == kFloat; };
  if (!is_half(arguments->toTensor().scalar_type()) || std::none_of(arguments, &stack->back(), is_float))
    return run_on_cpu(op, stack);
  run_lowered(op, stack, [&] {
    run_widened(op, stack, [](const Argument& argument, ScalarType type) {
      auto& name = argument.name();
      return is_half(type) && (name == "weight" || name == "bias" || name.starts_with("running_")) ? kFloat : type;
    });
  });
}

// A GPU sums a product of halves in float, and rounds once. Most CPUs take 10 to 100 times as long over halves.
inline void multiply(const OperatorHandle& op, Stack* stack) {
  auto type = arguments_of(op, stack)->toTensor().scalar_type();
  bool are_halves = is_half(type);
  for (auto value = arguments_of(op, stack); value != &stack->back() + 1; value++)
    are_halves &= !value->isTensor() || value->toTensor().scalar_type() == type;
  if (!are_halves) return run_on_cpu(op, stack);
  run_lowered(op, stack, [&] {
    run_widened(op, stack, [](const Argument&, ScalarType) { return kFloat; });
    stack->back() = stack->back().toTensor().to(type);
  });
}

inline bool is_product(const OperatorName& name) {
  for (auto each : {"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"})
    if (name.name == each) return name.overload_name.empty() || name.overload_name == "out";
  return false;
}

// Only CUDA's takes complex numbers. Its arguments are those of a sum.
inline void nansum(const OperatorHandle& op, Stack* stack) {
  auto& self = arguments_of(op, stack)[0];
  if (!self.toTensor().is_complex()) return run_on_cpu(op, stack);
  impl::ExcludeDispatchKeyGuard plain(above_kernels);
  self = self.toTensor().masked_fill(self.toTensor().isnan(), 0);
  auto overload = op.schema().overload_name().empty() ? "dim_IntList" : "IntList_out";
  Dispatcher::singleton().findSchemaOrThrow("aten::sum", overload).callBoxed(stack);
}

// Where a GPU's convolution of one group for each channel goes.
// (self, weight, kernel_size, bias, stride, padding, dilation)
inline void convolve_depthwise(const OperatorHandle& op, Stack* stack) {
  run_lowered(op, stack, [&] {
    auto arguments = arguments_of(op, stack);
    auto& input = arguments[0].toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(input.is_floating_point(), '"',
                                input.dim() == 4 ? "conv_depthwise2d_forward_cuda" : "conv_depthwise3d",
                                "\" not implemented for '", input.scalar_type(), "'");
    auto result = at::convolution(input, arguments[1].toTensor(), arguments[3].toOptional<Tensor>(),
                                  arguments[4].toIntVector(), arguments[5].toIntVector(), arguments[6].toIntVector(),
                                  /*transposed=*/false, /*output_padding=*/{0}, /*groups=*/input.size(1));
    torch::jit::drop(*stack, op.schema().arguments().size());
    stack->emplace_back(std::move(result));
  });
}

inline bool is_integer(const IValue& value) {
  return value.isTensor() ? isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/true) : value.isInt();
}

// An integer over zero raises on the CPU. An H100 gives these values, and code such as
// where(n > 0, total // n, 0) drops them.
// (self, other), and for div its rounding mode
inline void divide(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  bool is_exact = op.schema().name().starts_with("aten::div") && arguments[2].isNone();
  if (is_exact || !is_integer(arguments[0]) || !is_integer(arguments[1])) return run_on_cpu(op, stack);
  run_lowered(op, stack, [&] {
    auto is_zero = arguments[1].toTensor().eq(0);
    if (!is_zero.any().item<bool>()) return op.redispatchBoxed(cpu_keys, stack);
    arguments[1] = arguments[1].toTensor().masked_fill(is_zero, 1);
    auto& total = arguments[0];
    auto is_negative = total.isTensor() ? total.toTensor().lt(0) : is_zero.mul(total.toInt() < 0);
    auto& name = op.schema().name();
    bool is_div = name.starts_with("aten::div");
    bool floors = is_div ? arguments[2].toStringRef() == "floor" : name.starts_with("aten::floor");
    op.redispatchBoxed(cpu_keys, stack);
    auto& result = stack->back().toTensor();
    result.masked_fill_(is_zero, result.dtype() == kByte ? 255 : result.dtype() == kLong ? int64_t{UINT32_MAX} : -1);
    if (result.dtype() != kByte) result.masked_fill_(is_zero.logical_and(is_negative), floors ? -2 : -1);
  });
}

inline bool is_rounding_division(const OperatorName& name) {
  for (auto prefix : {"aten::floor_divide", "aten::fmod", "aten::remainder"})
    if (name.name.starts_with(prefix)) return true;
  return name.name.starts_with("aten::div") && name.overload_name.ends_with("mode");
}

// A CUDA wheel's fused _foreach_ kernels give way to the loop, which checks each pair's devices.
inline void loop_over_tensors(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
}

// (self, stream)
inline void record_stream_of_tensor(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  record_stream(arguments[0].toTensor().storage().data_ptr(), arguments[1].toStream());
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
inline Kernel* stand_in_for(const OperatorHandle& op) {
  auto& [name, overload] = op.operator_name();
  if (name == "aten::record_stream") return record_stream_of_tensor;
  // Generic, but they pick a device's code by themselves.
  for (auto generic : {"aten::copy_", "aten::convolution_backward", "aten::mode", "aten::conj_physical_"})
    if (name == generic) return run_on_cpu;
  if (overload.empty() && (name == "aten::_conv_depthwise2d" || name == "aten::conv_depthwise3d"))
    return convolve_depthwise;
  bool on_cpu = op.hasKernelForDispatchKey(DispatchKey::CPU);
  if (!on_cpu && !op.hasKernelForDispatchKey(DispatchKey::CUDA)) return nullptr;
  if (!on_cpu && name.starts_with("aten::_foreach_") && op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd))
    return loop_over_tensors;
  if (overload.empty() && (name == "aten::_softmax" || name == "aten::_log_softmax")) return softmax;
  if (overload.empty() && (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data"))
    return softmax_backward;
  if (name == "aten::nansum") return nansum;
  if (is_product(op.operator_name())) return multiply;
  if (on_cpu && is_rounding_division(op.operator_name())) return divide;
  if (on_cpu && is_fused_optimiser(name)) return step_optimiser;
  if (on_cpu && name.find("batch_norm") != std::string::npos) return batch_norm;
  if (touches_only_metadata(op)) return name == "aten::resize_" ? resize : run_as_is;
  return on_cpu ? run_on_cpu : run_on_cpu_or_refuse;
}

// Most operators have neither a check nor a rule.
struct StandIn : OperatorKernel {
  Kernel *run, *check;
  Rules rules;

  StandIn(const OperatorHandle& op, Kernel* run) : run(run), check(check_for(op.schema().name())), rules(op) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    if (check) check(op, stack);
    rules.run(op, stack, run);
  }
};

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
      kernel = decompose;
      put(DispatchKey::AutogradCUDA, boxed<decompose>());
    }
    put(DispatchKey::CUDA, KernelFunction::makeFromBoxedFunctor(std::make_unique<StandIn>(*op, kernel)));
  }
  // For the CPU kernels of extensions that are loaded later.
  new auto(dispatcher.registerFallback(DispatchKey::CUDA, boxed<run_on_cpu_or_refuse>(), "fastci"));
  new auto(dispatcher.registerFallback(DispatchKey::SparseCsrCUDA, boxed<refuse>(), "fastci"));
}

}  // namespace fastci
