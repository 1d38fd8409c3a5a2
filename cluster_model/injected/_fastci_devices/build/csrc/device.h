// What torch asks of a device, apart from kernels: a guard, generators and hooks.
// Tables are leaked on purpose, here and elsewhere: tensors outlive static destructors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/api/include/torch/version.h>

#include "memory.h"

namespace fastci {

// Set while streams wait for communication that the host has run ahead of. `streams.py` follows them.
inline std::atomic<bool> host_is_ahead;

// Set while `training/loop.py` counts them.
inline std::atomic<bool> host_waits_are_counted;

inline std::atomic<bool> graph_is_captured;

inline void refuse_wait_in_capture(StreamId stream) {
  TORCH_CHECK(!graph_is_captured || !stream || is_internal, "CUDA error: operation not permitted when stream is capturing");
}

inline void note_host_wait() {
  if (host_waits_are_counted && !is_internal) call_python("host_wait", {});
}

// Kernels run at once, so streams and events only say what a real GPU would order.
struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(Device d, StreamId id) { return Stream(Stream::UNSAFE, gpu(d.index()), id); }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpus; }
  Device getDevice() const override { return gpu(); }
  void uncheckedSetDevice(Device d) const noexcept override { current = gpu(d.index()).index(); }
  void setDevice(Device d) const override {
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 8
    constexpr int invalid_device = 101;
    if (d.index() >= gpus)
      throw AcceleratorError({__func__, __FILE__, __LINE__}, invalid_device, "CUDA error: invalid device ordinal");
#endif
    TORCH_CHECK(d.index() < gpus, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override {
    auto previous = gpu();
    setDevice(d);
    return previous;
  }

  Stream getStream(Device d) const override { return stream(d, current_streams[gpu(d.index()).index()]); }
  Stream getDefaultStream(Device d) const override { return stream(d, 0); }
  Stream getNewStream(Device d, int) const override {
    static std::atomic<int> made;
    return stream(d, made += 2);
  }
  // Odd, so that those which torch takes for each callback never share a queue with the program's.
  Stream getStreamFromGlobalPool(Device d, bool) const override {
    static std::atomic<int64_t> made = 1;
    return stream(d, made += 2);
  }
  Stream exchangeStream(Stream s) const override {
    return stream(s.device(), std::exchange(current_streams[s.device_index()], s.id()));
  }

  struct Event {
    int64_t nanoseconds;  // also its id
    Clock clock;
  };

  static int64_t id(void* event) { return event ? static_cast<Event*>(event)->nanoseconds : 0; }
  static void follow(int64_t follower, int64_t leader) {
    if (host_is_ahead) call_python("follow", {follower, leader});
  }
  static void catch_up(std::optional<int64_t> with) {
    if (host_is_ahead) call_python("catch_up", {with});
  }

  void record(void** event, const Stream& s, DeviceIndex, EventFlag) const override {
    auto now = std::chrono::steady_clock::now().time_since_epoch();
    if (!*event) *event = new Event;
    {
      std::lock_guard held(watch_lock);
      *static_cast<Event*>(*event) = {std::chrono::nanoseconds(now).count(), order.clock_of(order.of(s))};
    }
    follow(id(*event), s.id());
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return (id(end) - id(start)) / 1e6;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const Stream& s) const override {
    if (!event) return;
    follow(s.id(), id(event));
    std::lock_guard held(watch_lock);
    order.of(s).clock.join(static_cast<Event*>(event)->clock);
  }
  // The answer is always yes, and the host may rely on it.
  bool queryEvent(void* event) const override {
    std::lock_guard held(watch_lock);
    if (event) order.host_waits_for(static_cast<Event*>(event)->clock);
    return true;
  }
  bool queryStream(const Stream& s) const override {
    std::lock_guard held(watch_lock);
    order.host_waits_for(order.of(s).clock);
    return true;
  }
  void synchronizeStream(const Stream& s) const override {
    refuse_wait_in_capture(s.id());
    catch_up(s.id());
    queryStream(s);
    note_host_wait();
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    catch_up(id(event));
    queryEvent(event);
    note_host_wait();
  }
  void synchronizeDevice(DeviceIndex) const override {
    catch_up({});
    note_host_wait();
    std::lock_guard held(watch_lock);
    order.host_waits_for_all();
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& s) const override { record_stream(data, s); }
};

// The state is CUDA's (seed, offset), which DTensor and RNG trackers edit. The numbers are not CUDA's.
struct Rng : GeneratorImpl {
  struct State {
    uint64_t seed = default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state = std::make_shared<State>();  // the graph-safe calls share it

  explicit Rng(DeviceIndex index) : GeneratorImpl(gpu(index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  void set_offset(uint64_t offset) override { state->offset = offset; }
  uint64_t get_offset() const override { return state->offset; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state->seed;
  }
  void set_state(const TensorImpl& bytes) override {
    TORCH_CHECK_TYPE(bytes.is_cpu() && bytes.dtype() == kByte, "RNG state must be a torch.ByteTensor");
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(state.get(), bytes.data(), sizeof(State));
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, kByte);  // not through a mode that fakes tensors
    memcpy(bytes.data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<Rng&>(*other).state;
  }
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto twin = make_intrusive<Rng>(device().index());
    twin->state = state;
    return twin;
  }
  Rng* clone_impl() const override {
    auto clone = new Rng(device().index());
    *clone->state = *state;
    return clone;
  }

  // Seeds the CPU generator of one kernel. The constants are SplitMix64's.
  uint64_t next_seed() {
    state->offset += 4;
    return ((state->seed * 0x9E3779B97F4A7C15 + state->offset) * 0xBF58476D1CE4E5B9) >> 32;
  }
};
inline auto& default_rngs = *new std::vector<at::Generator>;

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpus > 0; }
  bool hasCUDA() const override { return gpus > 0; }
  std::string showConfig() const override { return "  - Simulated GPUs\n"; }
  long versionCUDART() const override { return 13000; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return gpus; }
  DeviceIndex deviceCount() const override { return gpus; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  void deviceSynchronize(DeviceIndex) const override {}
  Device getDeviceFromPtr(void*) const override { return gpu(); }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_rngs.at(gpu(index).index());
  }
  // `runtime.py` asks for one generator a device before anyone else can: those become the defaults.
  at::Generator getNewGenerator(DeviceIndex index) const override {
    auto rng = at::make_generator<Rng>(index);
    if (std::ssize(default_rngs) < gpus) default_rngs.push_back(rng);
    return rng;
  }
};

}  // namespace fastci
