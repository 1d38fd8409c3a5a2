// Sums a tensor up in six numbers. The distance between two tensors' projections estimates theirs.
#pragma once

#include <array>

#include "arguments.h"

namespace fastci {

// `cluster_model/_samples.py` reads these in this order.
struct Sketch {
  double squares, projections[4], hash;  // the hash is of its bytes, and 0 if there is no tensor
};

inline uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15;
  return bits ^ bits >> 29;
}

constexpr int sketch_chunk = 1024, sketch_lanes = 8;

// Of either sign and of many sizes, so that the equal steps of a sign-like optimiser do not cancel.
inline const auto sketch_weights = [] {
  std::array<float, sketch_chunk> weights;
  for (int i = 0; i < sketch_chunk; i++) {
    auto bits = scrambled(scrambled(i + 1));
    weights[i] = (bits & 1 ? 1 : -1) * (0.5f + (bits >> 54) / 1024.f);
  }
  return weights;
}();

template <class T>
[[gnu::optimize("O3")]] void project(const T* values, int64_t count, Sketch& sketch) {
  for (int64_t start = 0; start < count; start += sketch_chunk) {
    int size = std::min<int64_t>(count - start, sketch_chunk), padded = (size + sketch_lanes - 1) & -sketch_lanes;
    float chunk[sketch_chunk], sums[sketch_lanes] = {}, squares[sketch_lanes] = {};
    if constexpr (std::is_same_v<T, BFloat16>)
      for (int i = 0; i < size; i++) chunk[i] = __builtin_bit_cast(float, uint32_t{values[start + i].x} << 16);
    else
      for (int i = 0; i < size; i++) chunk[i] = values[start + i];
    for (int i = size; i < padded; i++) chunk[i] = 0;
    const float* weights = sketch_weights.data();
    for (int i = 0; i < padded; i += sketch_lanes)
      for (int lane = 0; lane < sketch_lanes; lane++) {
        sums[lane] += chunk[i + lane] * weights[i + lane];
        squares[lane] += chunk[i + lane] * chunk[i + lane];
      }
    auto bits = scrambled(scrambled(start + count));
    for (int lane = 0; lane < sketch_lanes; lane++) {
      sketch.squares += squares[lane];
      sketch.projections[(lane + (bits >> 62)) % 4] += bits >> lane & 1 ? sums[lane] : -sums[lane];
    }
  }
}

inline uint64_t hash_of(const char* bytes, size_t size) {
  uint64_t lanes[4] = {size, 1, 2, 3}, words[4];
  for (size_t start = 0; start < size; start += sizeof words) {
    if (size - start >= sizeof words) memcpy(words, bytes + start, sizeof words);
    else memcpy(memset(words, 0, sizeof words), bytes + start, size - start);
    lanes[0] = scrambled(lanes[0] + words[0]), lanes[1] = scrambled(lanes[1] + words[1]);
    lanes[2] = scrambled(lanes[2] + words[2]), lanes[3] = scrambled(lanes[3] + words[3]);
  }
  return scrambled(scrambled(scrambled(scrambled(lanes[0]) + lanes[1]) + lanes[2]) + lanes[3]);
}

// It reads the memory as it is, so no stream, mode or hook can tell.
inline Sketch sketch_of(const Tensor& tensor) {
  Sketch sketch{};
  if (!has_values(tensor)) return sketch;
  auto values = tensor;
  if (!tensor.is_contiguous()) {
    DataPtr borrowed(const_cast<void*>(tensor.storage().data()), kCPU);
    values = at::detail::make_tensor<TensorImpl>(Storage({}, tensor.storage().nbytes(), std::move(borrowed)), cpu_keys, tensor.dtype());
    values.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    impl::ExcludeDispatchKeyGuard unseen(above_kernels | python_ks);
    values = values.contiguous();
  }
  auto data = values.const_data_ptr();
  auto type = toRealValueType(values.scalar_type());
  auto count = values.nbytes() / elementSize(type);
  if (type == kFloat) project(static_cast<const float*>(data), count, sketch);
  else if (type == kDouble) project(static_cast<const double*>(data), count, sketch);
  else if (type == kBFloat16) project(static_cast<const BFloat16*>(data), count, sketch);
  else if (type == kHalf) project(static_cast<const Half*>(data), count, sketch);
  sketch.hash = hash_of(static_cast<const char*>(data), values.nbytes()) >> 12 | 1;
  return sketch;
}

}  // namespace fastci
