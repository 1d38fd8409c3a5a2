// A device's memory is the host's, counted as CUDA's caching allocator counts it.
#pragma once

#include <ATen/MapAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <set>

#include "use.h"

namespace fastci {

constexpr int64_t capacity = 80LL << 30;

// `memory.py` reads these in this order.
struct Tally {
  int64_t current, peak, allocated, freed;

  void add(int64_t amount) {
    peak = std::max(peak, current += amount);
    (amount > 0 ? allocated : freed) += std::abs(amount);
  }
};

struct Ledger {
  Tally bytes, requested_bytes, blocks, reserved_bytes;
  int64_t withheld;     // by set_per_process_memory_fraction
  int64_t before_test;  // left over from earlier tests
};
inline Ledger ledgers[most_gpus];
inline auto& ledger_lock = *new std::mutex;

inline int64_t rounded(int64_t size) { return (size + 511) / 512 * 512; }

// What is freed stays in the cache until that is emptied.
inline void reserve_only_what_is_used(Ledger& ledger) {
  constexpr int64_t segment = 2 << 20;
  ledger.reserved_bytes.add((ledger.bytes.current + segment - 1) / segment * segment - ledger.reserved_bytes.current);
}

inline void check_room(Device device, int64_t size) {
  auto& ledger = ledgers[device.index()];
  TORCH_CHECK_WITH(OutOfMemoryError, ledger.bytes.current + rounded(size) <= capacity - ledger.withheld,
                   "CUDA out of memory. Tried to allocate ", size, " bytes on simulated GPU ", int{device.index()},
                   ", which has ", capacity - ledger.withheld - ledger.bytes.current, " free.");
}

struct Block {
  DataPtr host;
  int64_t size;
  Device device;

  static DataPtr on(Device device, DataPtr host, int64_t size) {
    void* data = host.get();
    if (!size) return {data, device};
    check_room(device, size);
    auto block = new Block{std::move(host), size, device};
    block->book(1);
    return {data, block, release, device};
  }

  static void release(void* context) {
    std::unique_ptr<Block>(static_cast<Block*>(context))->book(-1);
  }

  void book(int sign) {
    std::lock_guard held(ledger_lock);
    static int64_t test;
    if (int64_t now = meter->test; std::exchange(test, now) != now)
      for (auto& each : ledgers) each.before_test = each.bytes.current;
    auto& ledger = ledgers[device.index()];
    ledger.bytes.add(sign * rounded(size));
    ledger.requested_bytes.add(sign * size);
    ledger.blocks.add(sign);
    if (ledger.bytes.current > ledger.reserved_bytes.current) reserve_only_what_is_used(ledger);
    ledger.before_test = std::min(ledger.before_test, ledger.bytes.current);
    int64_t grown = ledger.bytes.current - ledger.before_test, peak = meter->peak_bytes;
    while (grown > peak && !meter->peak_bytes.compare_exchange_weak(peak, grown)) {
    }
  }
};

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t size) override {
    check_room(gpu(), size);
    void* data = alloc_cpu(size);
    return Block::on(gpu(), {data, data, free_cpu, kCPU}, size);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};
inline auto& device_memory = *new DeviceMemory;

// The file that other processes can map to see this storage, if it has one.
inline const char* shared_file(const StorageImpl& storage) {
  auto block = storage.data_ptr().cast_context<Block>(Block::release);
  auto mapped = block ? at::MapAllocator::fromDataPtr(block->host) : nullptr;
  return mapped ? mapped->filename() : nullptr;
}

inline void move_to_file(StorageImpl& storage, const char* path, bool is_new) {
  auto size = storage.nbytes();
  auto flags = at::ALLOCATOR_MAPPED_SHARED | (is_new ? 0 : at::ALLOCATOR_MAPPED_NOCREATE);
  auto mapped = at::MapAllocator::makeDataPtr(path, flags, size, nullptr);
  if (is_new) memcpy(mapped.get(), storage.data(), size);
  auto device = storage.device();
  storage.set_data_ptr_noswap({nullptr, device});
  storage.set_data_ptr_noswap(Block::on(device, std::move(mapped), size));
}

struct PinnedMemory : DeviceMemory {
  static inline auto& lock = *new std::mutex;
  static inline auto& blocks = *new std::set<const void*>;

  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    std::lock_guard held(lock);
    blocks.insert(data);
    return {data, data, release, kCPU};
  }
  static void release(void* data) {
    std::lock_guard held(lock);
    blocks.erase(data);
    free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard held(lock);
    return blocks.contains(data);
  }
};
inline auto& pinned_memory = *new PinnedMemory;

}  // namespace fastci
