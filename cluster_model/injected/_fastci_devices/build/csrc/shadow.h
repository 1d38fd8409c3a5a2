// What is known of one allocation: who has used it, and which of its bytes hold no value yet.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "order.h"
#include "region.h"

namespace fastci {

using Site = int64_t;  // a line of the project, as `training/findings.py` numbers them; 0 if unknown

struct Access {
  Region region;
  Tick tick;
  Site site;
  bool writes;
  bool holds_memory = false;  // NCCL keeps the tensor alive for as long as it needs it
  bool is_of_freed = false;   // the memory was another tensor's then
};

// One queue's, oldest first.
struct Accesses {
  int queue;
  SmallVector<Access, 1> all;
};

// What became of each gradient that `training/updates.py` follows.
enum Fate : char { unread, accumulated, used };
inline auto& fates = *new std::unordered_map<int64_t, Fate>;

struct Shadow {
  struct Gradient {
    Region region;
    int64_t number;
  };

  SmallVector<Accesses, 1> accesses;
  int home = 0;                      // the queue that allocated it, and that gets it back
  SmallVector<int, 1> recorded;      // by record_stream
  Spans undefined;                   // never written, or computed from such bytes
  Site spread_at = 0;                // where they were first computed with; 0 while they are only moved
  Site allocated_at = 0;
  std::vector<Gradient> gradients;

  // An access that conflicts with this one, and that `clock` is not sure to come after.
  const Access* unordered(const Clock& clock, const Region& region, bool writes, int* queue) const {
    for (auto& [index, all] : accesses)
      for (auto each = all.rbegin(); each != all.rend() && !clock.knows(index, each->tick); each++) {
        // `races.h` reports what was not waited for at all.
        if (order[index].is_of_group && each->tick > order[index].waited_for) continue;
        if ((writes || each->writes) && region.meets(each->region)) return *queue = index, &*each;
      }
    return nullptr;
  }

  void add(int queue, Access access) {
    auto own = std::find_if(accesses.begin(), accesses.end(), [&](auto& each) { return each.queue == queue; });
    auto& all = own == accesses.end() ? accesses.emplace_back(Accesses{queue}).all : own->all;
    auto recent = all.end() - std::min<int64_t>(all.size(), 4);
    auto is_outdated = [&](auto& old) { return old.writes <= access.writes && old.region == access.region; };
    all.erase(std::remove_if(recent, all.end(), is_outdated), all.end());
    if (all.size() == 256) all.erase(all.begin(), all.begin() + 128);
    all.push_back(std::move(access));
  }

  void note_use_of_gradients(const Region& region, bool reads) {
    if (gradients.empty()) return;
    auto fate = torch::autograd::get_current_graph_task_id() == -1 ? used : accumulated;
    std::erase_if(gradients, [&](const Gradient& each) {
      auto known = fates.find(each.number);
      if (known == fates.end() || !reads) return known == fates.end() || region.encloses(each.region);
      if (region.begin < each.region.end && each.region.begin < region.end) known->second = std::max(known->second, fate);
      return known->second == used;
    });
  }
};

inline void define(Shadow& shadow, const Region& region) {
  if (shadow.undefined.empty()) return;
  shadow.undefined = without(shadow.undefined, region.is_intricate() ? Spans{{region.begin, region.end}} : region.spans());
  if (shadow.undefined.empty()) shadow.spread_at = 0;
}

// CUDA's allocator gives freed memory back to its own stream at once, whatever other streams are doing with it.
class FreedMemory {
 public:
  void put(const Shadow& shadow, int64_t size) {
    for (auto& [queue, all] : shadow.accesses) {
      auto& last = all.back();
      auto is_past = [&](int other) { return order.clock_of(order[other]).knows(queue, last.tick); };
      if (queue == shadow.home || last.holds_memory || is_past(shadow.home) ||
          std::any_of(shadow.recorded.begin(), shadow.recorded.end(), is_past))
        continue;
      if (in_use_.size() == 64) in_use_.erase(in_use_.begin());
      in_use_.push_back({shadow.home, queue, size, last.tick, last.site});
    }
  }

  // `shadow` is of a new allocation, which may be of any such block that is large enough.
  void reuse(Shadow& shadow, int64_t size) {
    std::erase_if(in_use_, [&](const Entry& each) {
      if (order.clock_of(order[each.home]).knows(each.user, each.tick)) return true;
      bool is_in_same_pool = (size <= 1 << 20) == (each.size <= 1 << 20);
      if (each.home != shadow.home || size > each.size || !is_in_same_pool || !shadow.accesses.empty()) return false;
      shadow.add(each.user, {Region(size), each.tick, each.site, /*writes=*/true, false, /*is_of_freed=*/true});
      return true;
    });
  }

 private:
  struct Entry {
    int home, user;
    int64_t size;
    Tick tick;
    Site site;
  };
  std::vector<Entry> in_use_;
};
inline auto& freed_memory = *new FreedMemory;

// Asking Python for a line costs more than most kernels do. So lines are noted only for a while after
// something was found: a training loop comes round to it again.
inline std::atomic<int64_t> sites_wanted;
inline auto& bytes_by_site = *new std::map<Site, int64_t>;

inline Site site_here() { return call_python("site", {}).toInt(); }
inline Site site_if_wanted() { return sites_wanted > 0 ? sites_wanted--, site_here() : 0; }

}  // namespace fastci
