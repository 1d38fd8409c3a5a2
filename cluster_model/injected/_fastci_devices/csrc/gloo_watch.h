// Tells `gloo.py` of each operation on gloo, also of those that torch issues from C++, and of each
// wait for one. Gloo itself still moves the data.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace fastci {

class WatchedWork : public c10d::Work {
 public:
  WatchedWork(int64_t number, intrusive_ptr<c10d::Backend> backend, intrusive_ptr<c10d::Work> work)
      : Work(-1, work->retrieveOpType()), number_(number), backend_(backend), work_(std::move(work)) {}

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    try {
      if (!std::exchange(waited_, true)) call_python("gloo_wait", {number_, int64_t{timeout.count()}});
    } catch (...) {
      new auto(backend_.lock());  // its destructor would wait for this operation, which cannot end
      throw;
    }
    bool is_done = work_->wait(timeout);
    c10d::Work::synchronize();
    return is_done;
  }
  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<Tensor> result() override { return work_->result(); }
  void synchronize() override { work_->synchronize(); }
  void abort() override { work_->abort(); }
  intrusive_ptr<ivalue::Future> getFuture() override { return work_->getFuture(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }

 private:
  int64_t number_;
  weak_intrusive_ptr<c10d::Backend> backend_;
  intrusive_ptr<c10d::Work> work_;
  bool waited_ = false;
};

inline void watch(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  intrusive_ptr<c10d::ProcessGroup> group;
  int64_t peer = 0, tag = 0, timeout = 0;
  auto value = arguments_of(op, stack);
  for (auto& argument : op.schema().arguments()) {
    auto& name = argument.name();
    if (name == "process_group") group = value->toCustomClass<c10d::ProcessGroup>();
    if (name == "root_rank" || name == "src" || name == "dst") peer = value->toInt();
    if (name == "tag") tag = value->toInt();
    if (name == "timeout") timeout = value->toInt();
    value++;
  }
  op.redispatchBoxed(keys.remove(DispatchKey::BackendSelect), stack);
  auto device = keys.highestBackendKey();
  if (!group || (device != BackendComponent::CPUBit && device != BackendComponent::CUDABit)) return;
  bool is_cuda = device == BackendComponent::CUDABit;
  auto backend = group->getBackend(is_cuda ? kCUDA : kCPU);
  if (backend->getBackendName() != "gloo") return;
  auto number = call_python("gloo_issue", {group, is_cuda, op.schema().name(), peer, tag, timeout});
  if (number.isNone()) return;
  auto work = stack->back().toCustomClass<c10d::Work>();
  stack->back() = intrusive_ptr<c10d::Work>(make_intrusive<WatchedWork>(number.toInt(), backend, work));
}

// Every call passes BackendSelect on its way to a device's kernel, and torch leaves that key free.
inline void watch_gloo() {
  auto& dispatcher = Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->schema().returns().empty())  // a work comes last
      new auto(dispatcher.registerImpl(name, DispatchKey::BackendSelect, KernelFunction::makeFromBoxedFunction<watch>(),
                                       {}, nullptr, "fastci"));
  }
}

}  // namespace fastci
