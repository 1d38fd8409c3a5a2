// scaled_dot_product_attention, by the kernel that an A100 would choose.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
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

  // Among those that are enabled. Conditions that vary with the GPU or with cuDNN's version are left out.
  bool has_fused_kernel() const {
    if (any([](auto& each) { return each.dim() != 4 || (each.sym_stride(3) != 1 && each.sym_size(3) != 1); }))
      return false;
    auto& enabled = at::globalContext();
    auto width = query.sym_size(3), value_width = value.sym_size(3);
    bool is_low = is_half(query.scalar_type());
    if (is_low && enabled.userEnabledFlashSDP() && !mask.defined() && width == value_width && width <= 256 &&
        !(is_causal && query.sym_size(2) != key.sym_size(2)))
      return true;
    int64_t alignment = is_low ? 8 : 4;
    if (width % alignment != 0 || value_width % alignment != 0) return false;
    if (is_low && enabled.userEnabledCuDNNSDP()) return true;
    return (is_low || query.dtype() == kFloat) && enabled.userEnabledMemEfficientSDP() &&
           (TORCH_VERSION_MINOR >= 14 || query.sym_size(1) == key.sym_size(1));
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
  if (!attention.can_fuse_on_cpu() || !attention.has_fused_kernel()) return decompose(op, stack);
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(attention.fuse_on_cpu());
}

}  // namespace fastci
