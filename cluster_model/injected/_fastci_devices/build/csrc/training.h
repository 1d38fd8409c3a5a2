// What the package `training` asks about tensors. Each comes as the address of its TensorImpl, or null.
#pragma once

#include "sketch.h"
#include "watch.h"

namespace fastci {

inline Tensor tensor_at(TensorImpl* address) {
  return address ? Tensor(intrusive_ptr<TensorImpl, UndefinedTensorImpl>::reclaim_copy(address)) : Tensor();
}

#pragma GCC visibility push(default)
extern "C" {

void fastci_check_training(bool is_on) { training_is_checked = is_on; }

int64_t fastci_test() { return meter->test; }

void fastci_count_host_waits(bool is_on) { host_waits_are_counted = is_on; }

void fastci_stop_following_garbage() { follows_garbage = false; }

void fastci_want_sites(int64_t kernels) { sites_wanted = kernels; }

int fastci_fewest_digits() { return fewest_digits; }

// pytest's own generators belong to all of its tests.
int64_t fastci_seed_for(int process) { return training_is_checked && process != meter->pytest ? meter->seed.load() : 0; }

Site fastci_peak_site() { return peak_site; }

int64_t fastci_bytes_in_use() {
  int64_t bytes = 0;
  for (int device = 0; device < gpus; device++) bytes += ledgers[device].bytes.current;
  return bytes;
}

// Of the memory that was allocated while sites were wanted: where most of what is left comes from.
Site fastci_site_of_survivors() {
  std::lock_guard held(watch_lock);
  auto most = std::max_element(bytes_by_site.begin(), bytes_by_site.end(), [](auto& a, auto& b) { return a.second < b.second; });
  return most == bytes_by_site.end() || most->second <= 0 ? 0 : most->first;
}

double fastci_value(TensorImpl* scalar) {
  auto tensor = tensor_at(scalar);
  auto type = has_values(tensor) ? tensor.scalar_type() : ScalarType::Undefined;
  if (type == kFloat) return *tensor.const_data_ptr<float>();
  if (type == kDouble) return *tensor.const_data_ptr<double>();
  if (type == kBFloat16) return *tensor.const_data_ptr<BFloat16>();
  return type == kHalf ? float{*tensor.const_data_ptr<Half>()} : NAN;
}

void fastci_sketch(TensorImpl** tensors, int count, Sketch* sketches) {
  Internal own;
  for (int i = 0; i < count; i++) sketches[i] = sketch_of(tensor_at(tensors[i]));
}

// Where garbage in one of these was first computed with. 0 if one is all garbage that was only moved, and -1 if none is.
Site fastci_garbage_in(TensorImpl** tensors, int count) {
  std::lock_guard held(watch_lock);
  for (int i = 0; follows_garbage && i < count; i++) {
    auto tensor = tensor_at(tensors[i]);
    auto shadow = shadow_of(tensor);
    auto found = shadow ? undefined_in(*shadow, Region(tensor)) : Undefined::none;
    if (found == Undefined::all || (found == Undefined::some && shadow->spread_at)) return shadow->spread_at;
  }
  return -1;
}

// They are numbered from the one returned. One that cannot be followed counts as used.
int64_t fastci_follow_gradients(TensorImpl** tensors, int count) {
  static int64_t next;
  std::lock_guard held(watch_lock);
  for (int i = 0; i < count; i++) {
    auto tensor = tensor_at(tensors[i]);
    auto shadow = tensor.defined() && tensor.is_cuda() ? shadow_of(tensor) : nullptr;
    fates[next + i] = shadow ? unread : used;
    if (shadow) shadow->gradients.push_back({Region(tensor), next + i});
  }
  return std::exchange(next, next + count);
}

// And stops following them.
void fastci_take_fates(int64_t first, int count, Fate* taken) {
  std::lock_guard held(watch_lock);
  for (int i = 0; i < count; i++) taken[i] = fates.extract(first + i).mapped();
}
}
#pragma GCC visibility pop

}  // namespace fastci
