// What CUDA's kernels refuse by a condition that no row of `cuda_table.h` can state. The words are torch's.
#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/native/ForeachUtils.h>

#include <bit>

#include "widening.h"

namespace fastci {

// (self, indices)
inline void check_index(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto device = arguments[0].toTensor().device();
  visit_tensors(arguments[1], [&](const Tensor& index) {
    TORCH_CHECK(index.is_cpu() || index.device() == device,
                "indices should be either on cpu or on the same device as the indexed tensor (", device, ")");
  });
}

// Indices may be anywhere, and so may a single value: (self, indices, values, accumulate)
inline void check_index_put(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto &self = arguments[0].toTensor(), &values = arguments[2].toTensor();
  if (values.device() == self.device() || !values.dim()) return;
  bool accumulates = arguments[3].toBool();
  int indices = 0, masks = 0;
  visit_tensors(arguments[1], [&](const Tensor& index) {
    indices++;
    masks += (index.dtype() == kBool || index.dtype() == kByte) && index.device() == self.device();
  });
  if (!accumulates && values.is_cpu() && values.numel() == 1 && indices == 1 && masks == 1) return;  // masked_fill_
  TORCH_CHECK(!self.is_cuda() || !(accumulates || at::globalContext().deterministicAlgorithms()), "expected device ",
              self.device(), " but got device ", values.device(), " for value tensor");
  check_same_device(self.device(), values.device());
}

// (self, mask, value)
inline void check_masked_fill(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto &self = arguments[0].toTensor(), &mask = arguments[1].toTensor();
  TORCH_CHECK(self.is_cuda() || !arguments[2].isTensor(), "masked_fill_: Expected inputs to be on same device");
  TORCH_CHECK(self.device() == mask.device() || is_generated,
              "expected self and mask to be on the same device, but got mask on ", mask.device(), " and self on ",
              self.device());
}

inline void alert_if(bool is_nondeterministic, const char* kernel) {
  if (is_nondeterministic && !is_generated) at::globalContext().alertNotDeterministic(kernel);
}

// (self, target, weight, reduction)
inline void check_nll_loss2d(const OperatorHandle& op, Stack* stack) {
  alert_if(arguments_of(op, stack)[3].toInt() != at::Reduction::None, "nll_loss2d_forward_out_cuda_template");
}

// (self, weights)
inline void check_bincount(const OperatorHandle& op, Stack* stack) {
  visit_tensors(arguments_of(op, stack)[1], [](const Tensor&) { alert_if(true, "_bincount_cuda"); });
}

// (self, dim, index, src, reduce)
inline void check_scatter_reduce(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto type = arguments[0].toTensor().scalar_type();
  auto& reduction = arguments[4].toStringRef();
  if (!arguments[2].toTensor().numel() || is_generated) return;
  TORCH_CHECK_NOT_IMPLEMENTED(reduction == "sum" || (type != kBool && !isComplexType(type)),
                              "\"cuda_scatter_gather_base_kernel_func\" not implemented for '", type, "'");
  alert_if(reduction == "prod", "scatter_reduce_cuda_prod_");
}

inline void check_median(const OperatorHandle& op, Stack*) {
  alert_if(op.schema().overload_name() == "dim_values", "median CUDA with indices output");
}

inline void check_floating(const Tensor& tensor, const char* kernel) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_floating_point() || is_generated, '"', kernel,
                              "\" not implemented for '", tensor.scalar_type(), "'");
}

// (input, p, train)
inline void check_dropout(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto& input = arguments[0].toTensor();
  if (input.numel() && arguments[1].toDouble() != 1 && arguments[2].toOptional<bool>().value_or(true))
    check_floating(input, "fused_dropout");
}

inline void check_embedding_renorm(const OperatorHandle& op, Stack* stack) {
  check_floating(arguments_of(op, stack)->toTensor(), "embedding_renorm_cuda_");
}

// (grad, ..., mode)
inline void check_embedding_bag_backward(const OperatorHandle& op, Stack* stack) {
  constexpr int max_mode = 2;
  auto arguments = arguments_of(op, stack);
  if (arguments[*op.schema().argumentIndexWithName("mode")].toInt() != max_mode) return;
  alert_if(true, "embedding_bag_backward_cuda_max");
  TORCH_CHECK_NOT_IMPLEMENTED(arguments[0].toTensor().dtype() != kBFloat16,
                              "\"embedding_bag_backward_cuda_max\" not implemented for 'BFloat16'");
}

// (self, dim, normalization), and for _fft_c2r the size of the last dimension
inline void check_fft(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto& self = arguments[0].toTensor();
  if (toRealValueType(self.scalar_type()) != kHalf) return;
  auto sizes = arguments[1].toIntVector();
  for (auto& each : sizes) each = self.size(each);
  if (op.schema().name() == "aten::_fft_c2r") sizes.back() = arguments[3].toInt();
  TORCH_CHECK(std::all_of(sizes.begin(), sizes.end(), std::has_single_bit<uint64_t>),
              "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, but "
              "got a signal size of", IntArrayRef(sizes));
}

// (self, mat2)
inline void check_int_mm(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto &self = arguments[0].toTensor(), &other = arguments[1].toTensor();
  if (self.dim() != 2 || other.dim() != 2) return;  // the CPU refuses too
  TORCH_CHECK(self.size(0) > 16, "self.size(0) needs to be greater than 16, but got ", self.size(0));
  for (auto [name, size] : {std::pair("self", self.size(1)), std::pair("mat2", other.size(1))})
    TORCH_CHECK(size > 0 && size % 8 == 0, name, ".size(1) needs to be greater than 0 and a multiple of 8, but got ",
                size);
}

// (self, b, rcond, driver)
inline void check_lstsq(const OperatorHandle& op, Stack* stack) {
  auto& driver = arguments_of(op, stack)[3];
  if (driver.isNone()) driver = "gels";
  TORCH_CHECK(!strcasecmp(driver.toStringRef().c_str(), "gels"),
              "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA");
}

inline Kernel* check_for(const std::string& name) {
  if (name == "aten::index") return check_index;
  if (name == "aten::_index_put_impl_") return check_index_put;
  if (name == "aten::masked_fill_") return check_masked_fill;
  if (name == "aten::nll_loss2d_forward") return check_nll_loss2d;
  if (name.starts_with("aten::scatter_reduce")) return check_scatter_reduce;
  if (name == "aten::bincount") return check_bincount;
  if (name == "aten::median" || name == "aten::nanmedian") return check_median;
  if (name.starts_with("aten::_fft_")) return check_fft;
  if (name == "aten::native_dropout") return check_dropout;
  if (name == "aten::embedding_renorm_") return check_embedding_renorm;
  if (name == "aten::_embedding_bag_backward" || name == "aten::_embedding_bag_dense_backward")
    return check_embedding_bag_backward;
  if (name == "aten::_int_mm") return check_int_mm;
  if (name == "aten::linalg_lstsq") return check_lstsq;
  return nullptr;
}

inline bool is_fused_optimiser(const std::string& name) {
  return name.starts_with("aten::_fused_ada") || name == "aten::_fused_sgd_";
}

// Parameters, gradients and each kind of state that is kept.
inline std::vector<std::vector<Tensor>> optimised_lists(const OperatorHandle& op, Stack* stack) {
  std::vector<std::vector<Tensor>> lists;
  auto value = arguments_of(op, stack);
  for (auto& argument : op.schema().arguments()) {
    if (value->isTensorList() && argument.name() != "state_steps" && !value->toListRef().empty())
      lists.push_back(value->toTensorVector());
    value++;
  }
  return lists;
}

inline void check_mixed_adam(const std::string& name, const std::vector<std::vector<Tensor>>& lists) {
  for (size_t i = 0; i < lists.size(); i++)
    for (auto& tensor : lists[i])
      TORCH_CHECK(tensor.dtype() == (i < 2 ? kFloat : kBFloat16), "Mixed-precision fused ",
                  name == "aten::_fused_adam_" ? "Adam" : "AdamW", " requires ",
                  i == 0 ? "float32 params" : i == 1 ? "float32 grads" : "bfloat16 optimizer states", ", got ",
                  tensor.scalar_type());
}

inline void check_alike(const std::string& name, ArrayRef<std::vector<Tensor>> lists) {
  std::vector<at::TensorList> views(lists.begin(), lists.end());
  for (auto& each : views)
    if (each.size() != views[0].size()) return;  // the CPU refuses too
  if (views.empty() || at::native::check_fast_path_restrictions(views)) return;
  TORCH_CHECK(name != "aten::_fused_sgd_", "Expected at::native::check_fast_path_restrictions(",
              views.size() > 2 ? " {params, grads, momentum_buffer_list}" : "{params, grads}",
              ") to be true, but got false.");
  TORCH_CHECK(false, "params, grads, ",
              name == "aten::_fused_adagrad_" ? "and state_sums"
              : views.size() > 4              ? "exp_avgs, exp_avg_sqs, and max_exp_avg_sqs"
                                              : "exp_avgs, and exp_avg_sqs",
              " must have same dtype, device, and layout");
}

// The kernel is given their addresses, unchecked. Only a rate may be on the CPU.
inline void check_optimiser_scalars(const OperatorHandle& op, Stack* stack) {
  auto value = arguments_of(op, stack);
  for (auto& argument : op.schema().arguments()) {
    auto& name = argument.name();
    visit_tensors(*value++, [&](const Tensor& tensor) {
      TORCH_CHECK(name != "lr" || tensor.is_cpu() || tensor.dtype() == kFloat,
                  "expected scalar type Float but found ", tensor.scalar_type());
      TORCH_CHECK(tensor.is_cuda() || (name != "grad_scale" && name != "found_inf" && name != "state_steps"),
                  "CUDA error: an illegal memory access was encountered: ", name, " is on the CPU");
    });
  }
}

// A fused kernel walks all its tensors' memory in step. Only CUDA's Adam can keep its state in bfloat16.
inline void step_optimiser(const OperatorHandle& op, Stack* stack) {
  check_optimiser_scalars(op, stack);
  run_lowered(op, stack, [&] {
    auto& name = op.schema().name();
    auto lists = optimised_lists(op, stack);
    if (!name.starts_with("aten::_fused_adam") || lists.size() < 3 || lists[0][0].dtype() == lists[2][0].dtype()) {
      check_alike(name, lists);
      return op.redispatchBoxed(cpu_keys, stack);
    }
    check_mixed_adam(name, lists);
    for (auto& list : lists)
      for (auto& tensor : list) tensor = tensor.to(kFloat);
    check_alike(name, lists);
    run_widened(op, stack, [](const Argument&, ScalarType type) { return is_half(type) ? kFloat : type; });
  });
}

}  // namespace fastci
