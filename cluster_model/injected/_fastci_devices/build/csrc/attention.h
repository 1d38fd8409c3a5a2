// scaled_dot_product_attention, by the kernel that an A100 would choose.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <torch/csrc/api/include/torch/version.h>

#include "widening.h"

namespace fastci {

// Operators such as _fused_rms_norm have a CUDA-only backward. Take the generic route, as the CPU does.
inline void decompose(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

class Attention {
 public:
  explicit Attention(const IValue* arguments)
      : query(arguments[0].toTensor()),
        key(arguments[1].toTensor()),
        value(arguments[2].toTensor()),
        mask(arguments[3].toOptional<Tensor>().value_or(Tensor())),
        dropout(arguments[4].toDouble()),
        is_causal(arguments[5].toBool()),
        scale(arguments[6].toOptional<double>()),
        shares_heads(arguments[7].toBool()) {}

  bool is_nested() const {
    return any([](auto& each) { return each.is_nested(); });
  }

  bool has_fused_kernel() const { return fits_flash() || fits_cudnn() || fits_efficient(); }

  // A subclass has rules for CUDA's operators by name: DTensor's are how context parallelism works.
  std::optional<Tensor> by_cudas_operator() const {
    if (!any([](auto& each) { return each.key_set().has(DispatchKey::Python); }) || !has_fused_kernel()) return {};
    if (mask.defined() || query.sym_size(3) % 8 != 0 || (!shares_heads && query.sym_size(1) != key.sym_size(1)))
      return {};
    bool wants_totals = at::GradMode::is_enabled() && any([](auto& each) { return each.requires_grad(); });
    for (auto backend : at::globalContext().sDPPriorityOrder()) {
      if (backend == at::SDPBackend::math && at::globalContext().userEnabledMathSDP()) break;
      if (backend == at::SDPBackend::flash_attention && fits_flash())
        return std::get<0>(at::_scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, false, scale));
      if (backend == at::SDPBackend::cudnn_attention && fits_cudnn())
        return std::get<0>(
            at::_scaled_dot_product_cudnn_attention(query, key, value, {}, wants_totals, dropout, is_causal, false, scale));
      if (backend == at::SDPBackend::efficient_attention && fits_efficient())
        return std::get<0>(
            at::_scaled_dot_product_efficient_attention(query, key, value, {}, wants_totals, dropout, is_causal, scale));
    }
    return {};
  }

  // Modes and subclasses have no rules for the CPU's fused kernel. What is in error is left to the generic route.
  bool can_fuse_on_cpu() const {
    auto is_odd = [&](const Tensor& each) {
      return at::isTensorSubclassLike(each) || each._fw_grad(0).defined() || each.device() != query.device() ||
             !each.numel();
    };
    if (dropout || any(is_odd) || any([&](auto& each) { return each.dim() != 4 || each.dtype() != query.dtype(); }))
      return false;
    if (key.sizes() != value.sizes() || key.size(0) != query.size(0) || key.size(3) != query.size(3)) return false;
    if (shares_heads ? query.size(1) % key.size(1) : query.size(1) != key.size(1)) return false;
    return !mask.defined() || (!is_odd(mask) && !mask.requires_grad() && at::is_expandable_to(mask.sizes(), scores()) &&
                               (mask.dtype() == kBool || mask.dtype() == query.dtype()));
  }

  // Like a GPU's, that kernel keeps no matrix of scores. It is slow on halves.
  Tensor fuse_on_cpu() const {
    auto widened = [&](const Tensor& each) {
      auto repeats = query.size(1) / each.size(1);
      return (repeats > 1 ? each.repeat_interleave(repeats, 1) : each).to(kFloat);
    };
    std::optional<Tensor> bias;
    if (mask.defined()) {
      bias = mask.dtype() == kBool ? mask.to(kFloat).log_() : mask.to(kFloat);
      while (bias->dim() < 4) bias = bias->unsqueeze(0);
    }
    auto [result, _] = at::_scaled_dot_product_flash_attention_for_cpu(widened(query), widened(key), widened(value), 0,
                                                                       is_causal, bias, scale);
    return result.to(query.scalar_type());
  }

 private:
  // And is enabled. Conditions that vary with the GPU or with cuDNN's version are left out.
  bool fits_flash() const {
    return at::globalContext().userEnabledFlashSDP() && is_dense() && is_half(query.scalar_type()) && !mask.defined() &&
           query.sym_size(3) == value.sym_size(3) && query.sym_size(3) <= 256 &&
           !(is_causal && query.sym_size(2) != key.sym_size(2));
  }

  bool fits_cudnn() const {
    return at::globalContext().userEnabledCuDNNSDP() && is_aligned() && is_half(query.scalar_type());
  }

  bool fits_efficient() const {
    return at::globalContext().userEnabledMemEfficientSDP() && is_aligned() &&
           (is_half(query.scalar_type()) || query.dtype() == kFloat) &&
           (TORCH_VERSION_MINOR >= 14 || query.sym_size(1) == key.sym_size(1));
  }

  bool is_dense() const {
    return !any([](auto& each) { return each.dim() != 4 || (each.sym_stride(3) != 1 && each.sym_size(3) != 1); });
  }

  bool is_aligned() const {
    int64_t alignment = is_half(query.scalar_type()) ? 8 : 4;
    return is_dense() && query.sym_size(3) % alignment == 0 && value.sym_size(3) % alignment == 0;
  }

  template <class F>
  bool any(const F& holds) const {
    return holds(query) || holds(key) || holds(value);
  }

  std::array<int64_t, 4> scores() const { return {query.size(0), query.size(1), query.size(2), key.size(2)}; }

  Tensor query, key, value, mask;
  double dropout;
  bool is_causal;
  std::optional<double> scale;
  bool shares_heads;
};

inline void attend(const OperatorHandle& op, Stack* stack) {
  Attention attention(arguments_of(op, stack));
  if (attention.is_nested()) return decompose(op, stack);
  TORCH_CHECK(at::globalContext().userEnabledMathSDP() || attention.has_fused_kernel(),
              "No available kernel. Aborting execution.");
  auto result = attention.by_cudas_operator();
  if (!result && attention.can_fuse_on_cpu() && attention.has_fused_kernel()) result = attention.fuse_on_cpu();
  if (!result) return decompose(op, stack);
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(*result);
}

}  // namespace fastci
