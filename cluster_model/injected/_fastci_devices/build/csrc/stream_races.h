// Finds two streams, or a stream and the host, that use the same bytes in no fixed order.
#pragma once

#include <ATen/record_function.h>

#include "memory.h"

namespace fastci {

// Those of one kernel or collective. It reports once the lock is released.
class Races {
 public:
  explicit Races(Site site = 0) : site_(site) {}

  void check(const Shadow& shadow, const Clock& clock, const Region& region, bool writes) {
    int queue;
    if (auto other = first_ ? nullptr : shadow.unordered(clock, region, writes, &queue))
      first_ = {writes, other->writes, order[queue].is_of_group, other->is_of_freed, other->site};
  }

  void access(Shadow& shadow, Queue& queue, const Region& region, bool writes, bool holds_memory = false) {
    check(shadow, queue.clock, region, writes);
    shadow.add(queue.index, {region, queue.last(), site_, writes, holds_memory});
  }

  void report(const std::string& operation, bool on_host = false) {
    if (!first_) return;
    auto [writes, other_writes, is_of_group, is_of_freed, other_site] = *first_;
    call_python("race", {operation, on_host, writes, other_writes, is_of_group, is_of_freed, other_site});
  }

 private:
  Site site_;
  std::optional<std::tuple<bool, bool, bool, bool, Site>> first_;
};

// The CPU's operators are observed only while a copy to or from pinned memory may be under way.
class HostAccesses {
 public:
  void expect(const Queue& queue) {
    if (!observer_) observer_ = at::addGlobalCallback(at::RecordFunctionCallback(observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    if (copies_.empty()) at::reenableCallback(observer_);
    copies_[queue.index] = queue.last();
  }

 private:
  static bool uses_values(const OperatorName& name) {
    // tolist() and numpy() read memory by themselves, just after the second.
    if (name.name == "aten::copy_" || name.name == "aten::resolve_neg") return true;
    auto op = Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !op->hasKernelForDispatchKey(DispatchKey::CPU)) return false;
    return !touches_only_metadata(*op);
  }

  static std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call);

  bool is_over() {
    std::erase_if(copies_, [](auto& copy) { return order.host().knows(copy.first, copy.second); });
    // Most programs drop a pinned batch once it is on its way.
    if (!PinnedMemory::in_use) copies_.clear();
    if (copies_.empty()) at::disableCallback(observer_);
    return copies_.empty();
  }

  at::CallbackHandle observer_ = 0;
  std::map<int, Tick> copies_;  // the last of each queue
};
inline auto& host_accesses = *new HostAccesses;

inline std::unique_ptr<at::ObserverContext> HostAccesses::observe(const at::RecordFunction& call) {
  if (!is_watched()) return nullptr;
  Races races;
  {
    std::lock_guard held(watch_lock);
    if (host_accesses.is_over()) return nullptr;
    bool has_gpu = false, has_pinned = false;
    for (auto& input : call.inputs())
      visit_tensors(input, [&](const Tensor& tensor) {
        has_gpu |= tensor.is_cuda();
        has_pinned |= tensor.is_cpu() && shadow_of(tensor);
      });
    auto name = has_pinned && !has_gpu ? call.operator_name() : std::nullopt;
    if (!name || !uses_values(*name)) return nullptr;
    auto schema = *call.operator_schema();
    for (size_t i = 0; i < call.inputs().size(); i++)
      visit_tensors(call.inputs()[i], [&](const Tensor& tensor) {
        if (auto shadow = shadow_of(tensor)) races.check(*shadow, order.host(), Region(tensor), is_written(schema.arguments()[i]));
      });
  }
  races.report(call.name(), /*on_host=*/true);
  return nullptr;
}

// NCCL's stream waits for the current one, and then runs the operation.
inline void watch_collective(int64_t group, Device device, const std::string& name, const std::vector<Tensor>& inputs,
                             const std::vector<Tensor>& outputs, bool keeps_own_values) {
  if (!is_watched()) return;
  Races races(site_if_wanted());
  {
    std::lock_guard held(watch_lock);
    auto &queue = order.of_group(group), &issuer = order.current_on(device);
    queue.clock.join(order.clock_of(issuer));
    order.launch(queue);
    for (auto tensors : {&inputs, &outputs})
      for (auto& tensor : *tensors) {
        auto shadow = shadow_of(tensor);
        if (!shadow) continue;
        Region region(tensor);
        bool is_output = tensors == &outputs;
        bool is_only_sent = keeps_own_values && name != "all_reduce" && name != "reduce";
        races.access(*shadow, queue, region, is_output && !is_only_sent, shadow->home == issuer.index);
        shadow->note_use_of_gradients(region, /*reads=*/true);
        if (is_output && !keeps_own_values) define(*shadow, region);
      }
  }
  races.report(name);
}

}  // namespace fastci
