// What the training checks see of one kernel: the bytes that it uses, and whether the host waits for it.
#pragma once

#include "stream_races.h"
#include "undefined.h"

namespace fastci {

// Of the test in hand.
inline std::atomic<int> fewest_digits = 53;  // of any type of float that a kernel has given
inline std::atomic<int64_t> noted_peak;
inline std::atomic<Site> peak_site;
inline std::atomic<bool> follows_garbage = true;  // until a kernel writes where it cannot be seen to

inline void forget_earlier_test() {
  static std::atomic<int64_t> test;
  if (test == meter->test) return;
  test = meter->test.load(), fewest_digits = 53, noted_peak = peak_site = 0, follows_garbage = true;
  std::lock_guard held(watch_lock);
  bytes_by_site.clear();
}

struct Traits {
  bool allocates, uses_no_values, overwrites, copies, moves, is_pointwise, gives_value, has_dynamic_shape, indexes, is_foreign;

  explicit Traits(const OperatorHandle& op) {
    auto& name = op.schema().name();
    auto is_among = [&](std::initializer_list<std::string_view> names) {
      return std::find(names.begin(), names.end(), std::string_view(name).substr(strlen("aten::"))) != names.end();
    };
    is_foreign = !name.starts_with("aten::");
    allocates = is_among({"empty", "empty_strided"});
    uses_no_values = allocates || is_among({"is_pinned", "_fused_sdp_choice", "_efficientzerotensor", "set_"});
    copies = is_among({"copy_"});
    overwrites = copies || is_among({"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_",
                                     "cauchy_", "log_normal_", "geometric_"});
    indexes = is_among({"index", "_index_put_impl_"});
    moves = copies || indexes ||
            is_among({"cat", "index_select", "gather", "index_copy", "index_copy_", "index_fill_", "scatter", "scatter_",
                      "masked_fill_", "masked_scatter_", "where", "flip", "roll"});
    is_pointwise = op.hasTag(at::Tag::pointwise) || name.starts_with("aten::_fused_");
    gives_value = op.hasTag(at::Tag::data_dependent_output);
    has_dynamic_shape = !indexes && (op.hasTag(at::Tag::dynamic_output_shape) || is_among({"histc"}));
  }

  static const Traits& of(const OperatorHandle& op) {
    static thread_local std::unordered_map<const FunctionSchema*, Traits> known;
    return known.try_emplace(&op.schema(), op).first->second;
  }
};

class Watch {
 public:
  Watch(const OperatorHandle& op, Stack* stack) : op_(op), traits_(Traits::of(op)) {
    forget_earlier_test();
    auto value = arguments_of(op, stack);
    bool is_first = true;
    for (auto& argument : op.schema().arguments()) {
      bool writes = is_written(argument), reads = !writes || !(argument.is_out() || (is_first && traits_.overwrites));
      visit_tensors(*value++, [&](const Tensor& tensor) {
        operands_.push_back({tensor, reads, writes});
        // Indices on the CPU are copied first, and a mask is counted.
        blocks_ |= traits_.indexes && !is_first && (tensor.is_cpu() ? tensor.dim() > 0 : tensor.dtype() == kBool);
      });
      is_first = false;
    }
    blocks_ |= traits_.gives_value || traits_.has_dynamic_shape;
    if (op.schema().name() == "aten::repeat_interleave") blocks_ = stack->back().isNone();
    if (traits_.copies) note_copy(stack->back().toBool());
    // A mask that is only filled is not counted.
    if (op.schema().name() == "aten::_index_put_impl_" && operands_.back().tensor.numel() == 1) blocks_ = false;
    if (blocks_) refuse_wait_in_capture(current_streams[current]);
  }

  // Before the kernel runs.
  void follow_garbage(Stack* stack, Call& call, function_ref<void()> compute) {
    if (traits_.uses_no_values || traits_.is_foreign || !follows_garbage) return;
    int64_t bytes = 0;
    {
      std::lock_guard held(watch_lock);
      for (auto& [tensor, reads, writes, is_new] : operands_) {
        auto shadow = reads ? shadow_of(tensor) : nullptr;
        if (auto found = shadow && !shadow->undefined.empty() ? undefined_in(*shadow, Region(tensor)) : Undefined::none;
            found != Undefined::none) {
          garbage_ = std::max(garbage_, found);
          spread_at_ = spread_at_ ? spread_at_ : shadow->spread_at;
        }
        if (tensor.layout() == kStrided) bytes += tensor.nbytes();
      }
      if (garbage_ == Undefined::none || traits_.gives_value || (traits_.copies && garbage_ == Undefined::all)) return;
      if (!GarbageTrial::is_affordable(bytes)) return;
    }
    differences_ = GarbageTrial(op_, stack, call, compute).differences;
  }

  // After it has run, and its results have been lifted.
  void finish(Stack* stack, Device device) {
    SmallVector<Tensor, 2> outputs;
    for (auto& each : operands_)
      if (each.writes) outputs.push_back(each.tensor);
    auto& returns = op_.schema().returns();
    for (size_t i = 0; i < returns.size(); i++)
      visit_tensors(torch::jit::peek(*stack, i, returns.size()), [&](const Tensor& tensor) {
        outputs.push_back(tensor);
        if (!returns[i].alias_info()) operands_.push_back({tensor, /*reads=*/false, /*writes=*/true, /*is_new=*/true});
      });
    Site site = site_if_wanted();
    Races races(site);
    {
      std::lock_guard held(watch_lock);
      book(races, device, site);
    }
    races.report(op_.schema().name());
    if (garbage_ != Undefined::none) {
      impl::ExcludeDispatchKeyGuard unseen(above_kernels | python_ks);
      pass_garbage_on(outputs);
    }
    if (blocks_) note_host_wait();
    note_peak(device);
  }

 private:
  struct Operand {
    Tensor tensor;
    bool reads, writes, is_new = false;
  };

  void note_copy(bool non_blocking) {
    auto &target = operands_[0].tensor, &source = operands_[1].tensor;
    if (target.is_cuda() == source.is_cuda() || !target.numel()) return;
    auto& on_host = target.is_cuda() ? source : target;
    std::lock_guard held(watch_lock);
    is_under_way_ = non_blocking && shadow_of(on_host) && on_host.is_non_overlapping_and_dense();
    // CUDA stages pageable memory: an upload then returns at once, and a download when it is done.
    blocks_ = !non_blocking || (!is_under_way_ && target.is_cpu());
  }

  void book(Races& races, Device device, Site site) {
    auto& queue = order.current_on(device);
    Queue* peer = nullptr;  // a copy between GPUs is fenced on the current streams of both
    for (auto& each : operands_)
      if (each.tensor.is_cuda() && each.tensor.device() != device) peer = &order.current_on(each.tensor.device());
    if (peer) queue.clock.join(order.clock_of(*peer));
    order.launch(queue);
    for (auto& [tensor, reads, writes, is_new] : operands_) {
      auto shadow = tensor.is_cuda() || traits_.copies ? shadow_of(tensor) : nullptr;
      if (!shadow) continue;
      if (is_new && site && !shadow->allocated_at) bytes_by_site[shadow->allocated_at = site] += tensor.storage().nbytes();
      if (is_new && traits_.allocates) shadow->undefined = {{0, int64_t(tensor.storage().nbytes())}};
      if (traits_.uses_no_values) continue;
      Region region(tensor);
      if (tensor.is_cpu()) PinnedMemory::in_use += shadow->accesses.empty();
      races.access(*shadow, queue, region, writes);
      shadow->note_use_of_gradients(region, reads);
      if (writes || traits_.is_foreign) define(*shadow, region);  // an extension may not say what it writes
      if (writes) note_precision(tensor.scalar_type());
    }
    if (peer) peer->clock.join(queue.clock);
    if (is_under_way_) host_accesses.expect(queue);
    if (blocks_) order.host_waits_for(queue.clock);
  }

  void pass_garbage_on(ArrayRef<Tensor> outputs) {
    bool is_whole = garbage_ == Undefined::all;
    if (traits_.gives_value || (traits_.copies && outputs[0].is_cpu())) {
      if (traits_.gives_value || (is_whole && spread_at_)) call_python("uninitialised", {spread_at_});
    } else if (traits_.copies && is_whole) {
      mark(outputs[0], {});
    } else if (differences_.size() == outputs.size()) {
      // Padding stays padding where each element depends only on its own.
      bool spreads = !traits_.moves && (is_whole || !traits_.is_pointwise);
      for (size_t i = 0; i < outputs.size(); i++) {
        auto& differs = differences_[i];
        if (!differs.defined() || differs.sizes() != outputs[i].sizes() || !differs.any().item<bool>()) continue;
        if (spreads && !spread_at_) spread_at_ = site_here();
        mark(outputs[i], differs);
      }
    }
  }

  // With no flags, all of it.
  void mark(const Tensor& tensor, const Tensor& elements) const {
    auto shadow = tensor.is_cuda() ? shadow_of(tensor) : nullptr;
    if (!shadow) return;
    if (!elements.defined() && tensor.nbytes() == tensor.storage().nbytes()) {
      std::lock_guard held(watch_lock);
      shadow->undefined = {{0, int64_t(tensor.nbytes())}};
      shadow->spread_at = spread_at_;
      return;
    }
    Flags flags(tensor);
    elements.defined() ? flags.of_elements().copy_(elements) : flags.of_elements().fill_(true);
    flags.store(spread_at_);
  }

  static void note_precision(ScalarType type) {
    int digits = type == kFloat ? 24 : type == kBFloat16 ? 8 : type == kHalf ? 11 : isFloat8Type(type) ? 4 : 53;
    if (digits < fewest_digits) fewest_digits = digits;
  }

  static void note_peak(Device device) {
    auto& ledger = ledgers[device.index()];
    if (int64_t bytes = ledger.bytes.current - ledger.before_test; bytes > noted_peak + noted_peak / 16 + 4096) {
      noted_peak = bytes;
      peak_site = site_here();
    }
  }

  const OperatorHandle& op_;
  const Traits& traits_;
  SmallVector<Operand, 6> operands_;
  bool blocks_ = false, is_under_way_ = false;
  Undefined garbage_ = Undefined::none;
  Site spread_at_ = 0;
  std::vector<Tensor> differences_;
};

}  // namespace fastci
