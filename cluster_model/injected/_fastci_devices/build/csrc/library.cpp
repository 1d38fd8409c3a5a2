// Makes CUDA a host-memory device. Loaded after `import torch`, on a CPU or a CUDA wheel alike:
// whatever the wheel registered for CUDA is displaced. No CUDA header is needed.
// It is one translation unit because torch's headers take most of the time to compile.
#include <ATen/native/transformers/attention.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/engine.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "gloo.h"
#include "gloo_watch.h"
#include "kernels.h"
#include "nccl.h"
#include "read_back.h"
#include "training.h"

using namespace fastci;

namespace {

struct DdpTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

template <class... Arguments>
int64_t choose_math_attention(Arguments...) {
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void fastci_install(int64_t memory) {
  capacity = memory;
  forget_use();
  impl::DeviceGuardImplRegistrar guard(kCUDA, new Guard);
  // Autograd counts devices once, to start a thread for each, after which a forked child cannot
  // call backward. Let it count none: `runtime.py` runs backward passes in the calling thread.
  torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
  SetAllocator(kCUDA, &device_memory, /*priority=*/255);
  // torch has cached its hooks object by now. It holds only a vtable pointer: build ours over it.
  static_assert(sizeof(Hooks) == sizeof(void*));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return std::make_unique<DdpTimer>(); }, REGISTRY_PREFERRED);
  // Attention asks this stub, not the dispatcher, which kernel to use.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_math_attention);
  struct : WarningHandler {
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard no_override_warnings(&quiet);
  take_over_kernels();
  take_over_allreduce();
}

void fastci_watch_gloo() { watch_gloo(); }

void fastci_refuse_launch() {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "This needs a real GPU: an extension launches a kernel of its own");
}

void fastci_set_gpus(int count) { gpus = count; }

bool fastci_set_generated(bool value) { return std::exchange(is_generated, value); }

void fastci_forget_use() { forget_use(); }

void fastci_map_meter(const char* path) {
  int file = open(path, O_RDWR);
  if (file < 0) return;  // this process has outlived the run
  auto mapped = mmap(nullptr, sizeof(Meter), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped != MAP_FAILED) meter = static_cast<Meter*>(mapped);
  close(file);
}

Ledger* fastci_ledger(int device) { return &ledgers[device]; }

void fastci_set_capturing(bool is_on) { graph_is_captured = is_on; }

void fastci_synchronize() { Guard().synchronizeDevice(current); }

bool fastci_set_internal(bool value) { return std::exchange(is_internal, value); }

void fastci_empty_cache() {
  {
    std::lock_guard held(watch_lock);
    order.host_waits_for_all();  // as cudaFree does
  }
  std::lock_guard held(ledger_lock);
  for (auto& ledger : ledgers) reserve_only_what_is_used(ledger);
}

const char* fastci_share(StorageImpl* storage, const char* path, bool is_new) try {
  if (!shared_file(*storage)) move_to_file(*storage, path, is_new);
  return shared_file(*storage);
} catch (const c10::Error&) {
  return nullptr;
}

void fastci_watch(int64_t work, const char* data, size_t size, bool written) {
  in_flight.watch(work, data, size, written);
}

void fastci_set_ahead(bool is_ahead) { set_ahead(is_ahead); }

void fastci_unwatch(int64_t work) { in_flight.unwatch(work); }

void fastci_add_backend(const char* registered_name, int64_t group) {
  auto carrier = c10d::resolve_process_group(registered_name);
  auto backend = make_intrusive<Nccl>(group, carrier->getRank(), carrier->getSize());
  carrier->setBackend(kCUDA, c10d::ProcessGroup::BackendType::NCCL, backend);
}

bool fastci_resize(StorageImpl* storage, size_t size) try {
  DeviceGuard on_device(storage->device());
  auto data = device_memory.allocate(size);
  if (storage->data() && size) memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  leave_undefined(*storage, storage->nbytes());
  storage->set_nbytes(size);
  return true;
} catch (const c10::Error&) {
  return false;
}
}
#pragma GCC visibility pop
