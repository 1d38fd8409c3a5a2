// Which device is current, and which ones the test in hand has used.
#pragma once

#include "python.h"

namespace fastci {

constexpr int most_gpus = 128;
inline std::atomic<int> gpus;
inline thread_local DeviceIndex current;

inline Device gpu(DeviceIndex index = -1) { return {kCUDA, index < 0 ? current : index}; }

// All processes of a test map the same one, so workers that outlive a test see the next begin.
struct Meter {
  std::atomic<int64_t> test, peak_bytes, seed, pytest;  // the last is its process id
};
inline Meter* meter = new Meter;

inline std::atomic<int64_t> used_in_test[most_gpus];

inline void forget_use() {
  for (auto& test : used_in_test) test = -1;
}

inline void note_use(Device device) {
  if (used_in_test[device.index()] == meter->test) return;
  call_python("use", {int64_t{device.index()}});
  used_in_test[device.index()] = meter->test.load();
}

}  // namespace fastci
