// Follows the values of memory that nothing has written, to see whether they reach a result.
// A kernel that reads some is run twice more, with two kinds of garbage: what then differs depends on them.
// So no kernel needs a rule of its own, be it a mask, a gather or a product with beta=0.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/FunctionRef.h>

#include "call.h"

namespace fastci {

enum class Undefined { none, some, all };

inline Undefined undefined_in(const Shadow& shadow, const Region& region) {
  if (shadow.undefined.empty()) return Undefined::none;
  auto spans = region.is_intricate() ? Spans{{region.begin, region.end}} : region.spans();
  auto bytes = bytes_in_both(shadow.undefined, spans);
  return !bytes ? Undefined::none : bytes == bytes_in_both(spans, spans) ? Undefined::all : Undefined::some;
}

// A flag for each element from a tensor's first to its last, gaps included.
class Flags {
 public:
  explicit Flags(const Tensor& tensor) : tensor_(tensor), region_(tensor), item_(tensor.itemsize()) {
    flags_ = Tensor(at::detail::empty_cpu({(region_.end - region_.begin) / item_}, kBool)).zero_();
    std::lock_guard held(watch_lock);
    for (auto [begin, end] : shadow_of(tensor)->undefined) {
      auto first = (std::max(begin, region_.begin) - region_.begin) / item_;
      auto last = (std::min(end, region_.end) - region_.begin) / item_;
      if (first < last) memset(flags_.data_ptr<bool>() + first, true, last - first);
    }
  }

  Tensor of_elements() const { return flags_.as_strided(tensor_.sizes(), tensor_.strides()); }

  void store(Site spread_at) const {
    std::lock_guard held(watch_lock);
    auto& shadow = *shadow_of(tensor_);
    auto spans = without(shadow.undefined, {{region_.begin, region_.end}});
    auto first = flags_.data_ptr<bool>(), last = first + flags_.numel();
    for (auto begin = first, end = first; (begin = std::find(end, last, true)) != last;) {
      end = std::find(begin, last, false);
      spans.push_back({region_.begin + (begin - first) * item_, region_.begin + (end - first) * item_});
    }
    shadow.undefined = merged(std::move(spans));
    if (!shadow.spread_at) shadow.spread_at = spread_at;
  }

 private:
  Tensor tensor_, flags_;
  Region region_;
  int64_t item_;
};

class GarbageTrial {
 public:
  // The stack holds the call's lowered arguments, before and after.
  GarbageTrial(const OperatorHandle& op, Stack* stack, Call& call, function_ref<void()> compute) {
    Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    auto below = stack->size() - arguments.size();
    auto generator = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    auto engine = generator->engine();
    auto restore = [&] {
      stack->resize(below);
      stack->insert(stack->end(), arguments.begin(), arguments.end());
      if (op.hasTag(at::Tag::nondeterministic_seeded)) generator->set_engine(engine);
    };
    try {
      auto ours = outputs_with(/*is_wild=*/false, op, stack, call, compute);
      restore();
      auto theirs = outputs_with(/*is_wild=*/true, op, stack, call, compute);
      for (size_t i = 0; i < ours.size(); i++) differences.push_back(difference(ours[i], theirs[i]));
    } catch (const std::exception&) {  // garbage is no valid index, say. The real call will tell.
      differences.clear();
    }
    restore();
  }

  // For each argument that is written and then each result that is a tensor: which elements depend on garbage.
  std::vector<Tensor> differences;

  // A test that trains on garbage from end to end would take several times as long.
  static bool is_affordable(int64_t bytes) {
    static int64_t test, spent;
    if (int64_t now = meter->test; std::exchange(test, now) != now) spent = 0;
    constexpr int64_t for_each_call = 1 << 16, budget = 1 << 28;
    return spent + bytes <= budget && (spent += bytes + for_each_call);
  }

 private:
  static double garbage(const OperatorHandle& op, const Tensor& tensor, bool is_wild) {
    if (!tensor.is_floating_point()) return is_wild;
    for (auto comparison : {"aten::gt", "aten::ge", "aten::lt", "aten::le"})
      if (op.schema().name() == comparison) return is_wild ? INFINITY : -INFINITY;
    return is_wild ? NAN : 0;
  }

  static std::vector<Tensor> outputs_with(bool is_wild, const OperatorHandle& op, Stack* stack, Call& call,
                                          function_ref<void()> compute) {
    std::vector<Tensor> outputs;
    auto value = arguments_of(op, stack);
    for (auto& argument : op.schema().arguments()) {
      if (value->isGenerator()) *value = value->toGenerator().clone();
      map_tensors(*value++, [&](const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        auto original = call.lift(tensor), copy = tensor;
        bool has_garbage = original.is_cuda() && shadow_of(original) && !shadow_of(original)->undefined.empty();
        if (has_garbage || is_written(argument)) copy = tensor.clone();
        if (has_garbage) copy.masked_fill_(Flags(original).of_elements(), garbage(op, copy, is_wild));
        if (is_written(argument)) outputs.push_back(copy);
        return copy;
      });
    }
    compute();
    for (auto& result : torch::jit::last(*stack, op.schema().returns().size()))
      visit_tensors(result, [&](const Tensor& tensor) { outputs.push_back(tensor); });
    return outputs;
  }

  static Tensor difference(const Tensor& ours, const Tensor& theirs) {
    if (ours.layout() != kStrided || ours.sizes() != theirs.sizes()) return {};
    return ours.ne(theirs).logical_and_(ours.isnan().logical_and_(theirs.isnan()).logical_not_());
  }
};

}  // namespace fastci
