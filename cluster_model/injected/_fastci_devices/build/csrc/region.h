// Which bytes of its storage a tensor stands for.
#pragma once

#include <algorithm>

#include "python.h"

namespace fastci {

struct Span {
  int64_t begin, end;
};
using Spans = std::vector<Span>;  // in order, and apart

inline int64_t bytes_in_both(const Spans& ours, const Spans& theirs) {
  int64_t common = 0;
  for (auto a = ours.begin(), b = theirs.begin(); a != ours.end() && b != theirs.end(); a->end < b->end ? a++ : b++)
    common += std::max<int64_t>(std::min(a->end, b->end) - std::max(a->begin, b->begin), 0);
  return common;
}

inline Spans without(const Spans& spans, const Spans& holes) {
  Spans left;
  auto hole = holes.begin();
  for (auto [begin, end] : spans) {
    while (hole != holes.end() && hole->end <= begin) hole++;
    for (auto next = hole; next != holes.end() && next->begin < end; begin = next++->end)
      if (begin < next->begin) left.push_back({begin, next->begin});
    if (begin < end) left.push_back({begin, end});
  }
  return left;
}

inline Spans merged(Spans spans) {
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.begin < b.begin; });
  Spans apart;
  for (auto span : spans) {
    if (apart.empty() || apart.back().end < span.begin) apart.push_back(span);
    else apart.back().end = std::max(apart.back().end, span.end);
  }
  return apart;
}

struct Region {
  struct Repeat {
    int64_t stride, count;
    bool operator==(const Repeat&) const = default;
  };

  int64_t begin, end, run;  // `run` bytes lie together, and are repeated
  SmallVector<Repeat, 1> repeats;

  explicit Region(int64_t size) : begin(0), end(size), run(size) {}

  explicit Region(const Tensor& tensor) : begin(tensor.storage_offset() * tensor.itemsize()), run(tensor.itemsize()) {
    if (tensor.is_non_overlapping_and_dense()) {
      end = begin + (run *= tensor.numel());
      return;
    }
    for (int64_t dim = 0; dim < tensor.dim(); dim++) {
      Repeat next{tensor.stride(dim) * run, tensor.size(dim)};
      auto place = std::find_if(repeats.begin(), repeats.end(), [&](Repeat each) { return each.stride > next.stride; });
      if (next.count > 1) repeats.insert(place, next);
    }
    end = begin + run;
    for (auto [stride, count] : repeats) end += stride * (count - 1);
    for (; !repeats.empty() && repeats[0].stride <= run; repeats.erase(repeats.begin()))
      run += repeats[0].stride * (repeats[0].count - 1);
  }

  bool operator==(const Region& other) const {
    return begin == other.begin && run == other.run && repeats == other.repeats;
  }

  // With more gaps than this, a list of them would cost more than the kernel does.
  bool is_intricate() const {
    int64_t runs = 1;
    for (auto& repeat : repeats) runs *= repeat.count;
    return runs > 1024;
  }

  Spans spans() const {
    Spans all{{begin, begin + run}};
    for (auto [stride, count] : repeats)
      for (int64_t i = 0, size = all.size(); i < size * (count - 1); i++)
        all.push_back({all[i].begin + stride, all[i].end + stride});
    return repeats.empty() ? all : merged(std::move(all));
  }

  // False where it cannot tell.
  bool meets(const Region& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    if (begin == other.begin || end == other.end || encloses(other) || other.encloses(*this)) return true;
    return !is_intricate() && !other.is_intricate() && bytes_in_both(spans(), other.spans());
  }

  bool encloses(const Region& other) const { return repeats.empty() && begin <= other.begin && other.end <= end; }
};

}  // namespace fastci
