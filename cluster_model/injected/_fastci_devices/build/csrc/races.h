// Catches a kernel that uses a buffer of communication that has not been waited for.
#pragma once

#include <map>
#include <set>

#include "python.h"

namespace fastci {

class InFlight {
 public:
  void watch(int64_t work, const char* data, size_t size, bool written) {
    std::lock_guard held(lock_);
    buffers_.insert({work, {data, data + size, written}});
    any_ = true;
  }

  void unwatch(int64_t work) {
    std::lock_guard held(lock_);
    buffers_.erase(work);
    any_ = !buffers_.empty();
  }

  void check(const Tensor& tensor, bool writes) {
    if (!any_ || !tensor.numel() || !tensor.storage().data()) return;
    int64_t span = 1;
    for (int64_t i = 0; i < tensor.dim(); i++) span += (tensor.size(i) - 1) * tensor.stride(i);
    auto begin = static_cast<const char*>(tensor.const_data_ptr());
    // The span of a tensor with gaps may enclose a buffer that it never touches.
    for (auto work : conflicts({begin, begin + span * tensor.itemsize(), writes}))
      call_python("touch", {work, /*surely=*/tensor.is_non_overlapping_and_dense()});
  }

 private:
  struct Buffer {
    const char *begin, *end;
    bool written;
  };

  std::set<int64_t> conflicts(Buffer use) {
    std::set<int64_t> works;
    std::lock_guard held(lock_);
    for (auto& [work, buffer] : buffers_)
      if (use.begin < buffer.end && buffer.begin < use.end && (use.written || buffer.written)) works.insert(work);
    return works;
  }

  std::mutex lock_;
  std::atomic<bool> any_ = false;
  std::multimap<int64_t, Buffer> buffers_;
};
inline auto& in_flight = *new InFlight;

}  // namespace fastci
