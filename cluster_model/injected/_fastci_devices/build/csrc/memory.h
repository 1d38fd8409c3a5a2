// A device's memory is the host's, counted as CUDA's caching allocator counts it.
#pragma once

#include <ATen/MapAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "arguments.h"
#include "shadow.h"

namespace fastci {

inline int64_t capacity;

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
  Shadow shadow;

  static DataPtr on(Device device, DataPtr host, int64_t size) {
    void* data = host.get();
    if (!size) return {data, device};
    check_room(device, size);
    auto block = new Block{std::move(host), size, device};
    block->book(1);
    if (training_is_checked) {
      std::lock_guard held(watch_lock);
      block->shadow.home = order.current_on(device).index;
      if (!is_internal) freed_memory.reuse(block->shadow, rounded(size));
    }
    return {data, block, release, device};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->book(-1);
    if (!training_is_checked) return;
    std::lock_guard held(watch_lock);
    freed_memory.put(block->shadow, rounded(block->size));
    if (block->shadow.allocated_at) bytes_by_site[block->shadow.allocated_at] -= block->size;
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
  static inline auto& blocks = *new std::map<const void*, Shadow>;
  static inline int64_t in_use;  // how many of them a stream has accessed

  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    std::lock_guard held(watch_lock);
    blocks[data];
    return {data, data, release, kCPU};
  }
  static void release(void* data) {
    std::lock_guard held(watch_lock);
    in_use -= !blocks[data].accesses.empty();
    blocks.erase(data);
    free_cpu(data);
  }
  static bool holds(const void* data) {
    std::lock_guard held(watch_lock);
    return blocks.contains(data);
  }
};
inline auto& pinned_memory = *new PinnedMemory;

// None for pageable memory, and for what other processes can write. Hold `watch_lock` for a tensor on the CPU.
inline Shadow* shadow_of(const Tensor& tensor) {
  if (!has_values(tensor)) return nullptr;
  if (tensor.is_cpu()) {
    auto pinned = PinnedMemory::blocks.find(tensor.storage().data());
    return pinned == PinnedMemory::blocks.end() ? nullptr : &pinned->second;
  }
  auto block = tensor.storage().data_ptr().cast_context<Block>(Block::release);
  return block && !at::MapAllocator::fromDataPtr(block->host) ? &block->shadow : nullptr;
}

inline void record_stream(const DataPtr& data, Stream stream) {
  auto block = data.cast_context<Block>(Block::release);
  if (!block || !training_is_checked) return;
  std::lock_guard held(watch_lock);
  auto& recorded = block->shadow.recorded;
  if (int queue = order.of(stream).index; !std::count(recorded.begin(), recorded.end(), queue)) recorded.push_back(queue);
}

// Of a storage that has just grown.
inline void leave_undefined(const StorageImpl& storage, int64_t from) {
  auto block = storage.data_ptr().cast_context<Block>(Block::release);
  if (block && is_watched() && from < block->size) block->shadow.undefined = {{from, block->size}};
}

}  // namespace fastci
