// Tells `gloo.py` of each operation on gloo, also of those that torch issues from C++, and of each
// wait for one. Gloo itself still moves the data.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace fastci {

class WatchedWork : public c10d::Work {
 public:
  WatchedWork(int64_t number, intrusive_ptr<c10d::Work> work)
      : Work(-1, work->retrieveOpType()), number_(number), work_(std::move(work)) {}

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    call_python("gloo_wait", {number_, int64_t{timeout.count()}});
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
  intrusive_ptr<ivalue::Future> getFuture() override {
    auto future = work_->getFuture();
    call_python("gloo_future", {number_});
    return future;
  }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }

 private:
  int64_t number_;
  intrusive_ptr<c10d::Work> work_;
};

// Returns the operation's number, if its work is to be watched.
inline IValue announce(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  auto device = keys.highestBackendKey();
  if (device != BackendComponent::CPUBit && device != BackendComponent::CUDABit) return {};
  intrusive_ptr<c10d::ProcessGroup> group;
  std::vector<Tensor> own;  // a list of lists holds other ranks' shares
  IValue reduction;
  int64_t peer = 0, tag = 0, timeout = 0;
  bool blocks = op.schema().returns().empty();
  auto value = arguments_of(op, stack);
  for (auto& argument : op.schema().arguments()) {
    auto& name = argument.name();
    if (!group && value->isTensor()) own = {value->toTensor()};
    if (!group && value->isTensorList()) own = value->toTensorVector();
    if (name == "process_group") group = value->toCustomClass<c10d::ProcessGroup>();
    if (name == "reduce_op") reduction = int64_t{value->toCustomClass<c10d::ReduceOp>()->op_};
    if (name == "root_rank" || name == "src" || name == "dst") peer = value->toInt();
    if (name == "tag") tag = value->toInt();
    if (name == "timeout") timeout = value->toInt();
    if (name == "async_op") blocks = !value->toBool();
    value++;
  }
  bool is_cuda = device == BackendComponent::CUDABit;
  if (!group || group->getBackend(is_cuda ? kCUDA : kCPU)->getBackendName() != "gloo") return {};
  return call_python("gloo_issue", {group, is_cuda, op.schema().name(), own, reduction, peer, tag, timeout, blocks});
}

// The hub hears first, as gloo aborts the process when it meets a message of the wrong size.
inline void watch(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  auto number = announce(op, keys, stack);
  op.redispatchBoxed(keys.remove(DispatchKey::BackendSelect), stack);
  if (number.isNone()) return;
  auto work = stack->back().toCustomClass<c10d::Work>();  // it comes last
  stack->back() = intrusive_ptr<c10d::Work>(make_intrusive<WatchedWork>(number.toInt(), work));
}

// Every call passes BackendSelect on its way to a device's kernel, and torch leaves that key free.
inline void watch_gloo() {
  auto& dispatcher = Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    if (name.name.starts_with("c10d::") && dispatcher.findSchema(name))
      new auto(dispatcher.registerImpl(name, DispatchKey::BackendSelect, KernelFunction::makeFromBoxedFunction<watch>(),
                                       {}, nullptr, "fastci"));
  }
}

}  // namespace fastci
