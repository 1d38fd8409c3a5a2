// What a real GPU would be sure to have finished, and when: a vector clock for each stream and for the host.
#pragma once

#include <deque>
#include <unordered_map>

#include "use.h"

namespace fastci {

inline std::atomic<bool> training_is_checked;
inline bool is_watched() { return training_is_checked && !is_internal; }

// Guards the clocks and every `Shadow`. Python is never called while it is held.
inline auto& watch_lock = *new std::mutex;

inline thread_local StreamId current_streams[most_gpus];

using Tick = int64_t;

// For each queue, by its index, the last kernel that has finished.
struct Clock {
  std::vector<Tick> ticks;

  bool knows(int queue, Tick tick) const { return (queue < std::ssize(ticks) ? ticks[queue] : 0) >= tick; }

  void join(const Clock& other) {
    if (ticks.size() < other.ticks.size()) ticks.resize(other.ticks.size());
    for (size_t i = 0; i < other.ticks.size(); i++) ticks[i] = std::max(ticks[i], other.ticks[i]);
  }
};

// A stream, or the one that NCCL keeps for a group.
struct Queue {
  int index;
  bool is_of_group;
  Clock clock;
  int64_t host_version = 0;
  Tick waited_for = 0;  // of a group's: the last operation on which anyone has called `wait`

  Tick last() const { return clock.ticks[index]; }
};

class Order {
 public:
  // Streams share queues, as they do in torch's pools. That can hide a race, but not make one.
  Queue& of(Stream stream) { return find(stream.device_index() * 2 * pool + (stream.id() ? 1 + stream.id() % pool : 0)); }
  Queue& of_group(int64_t group) { return find(-1 - group % pool); }
  Queue& current_on(Device device) { return of(Stream(Stream::UNSAFE, device, current_streams[device.index()])); }
  Queue& operator[](int index) { return queues_[index]; }

  const Clock& host() const { return host_; }

  // Of whatever the host puts in this queue next.
  const Clock& clock_of(Queue& queue) {
    // Which test came before depends on the selection, so none races with another.
    if (int64_t test = meter->test; std::exchange(test_, test) != test) host_waits_for_all();
    if (std::exchange(queue.host_version, host_version_) != host_version_) queue.clock.join(host_);
    return queue.clock;
  }

  void launch(Queue& queue) {
    clock_of(queue);
    queue.clock.ticks[queue.index]++;
  }

  void host_waits_for(const Clock& clock) {
    host_.join(clock);
    host_version_++;
  }

  void host_waits_for_all() {
    for (auto& queue : queues_) host_waits_for(queue.clock);
  }

 private:
  static constexpr int pool = 64;

  Queue& find(int64_t key) {
    auto [place, is_new] = indices_.try_emplace(key, queues_.size());
    if (is_new) queues_.push_back({place->second, key < 0, {std::vector<Tick>(queues_.size() + 1)}});
    return queues_[place->second];
  }

  std::deque<Queue> queues_;
  std::unordered_map<int64_t, int> indices_;
  Clock host_;
  int64_t host_version_ = 0, test_ = 0;
};
inline auto& order = *new Order;

}  // namespace fastci
