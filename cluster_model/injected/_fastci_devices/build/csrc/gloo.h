// Gloo moves CUDA tensors through host memory by itself, except in all-reduce: that code is in a
// registry which a CPU wheel leaves empty, so the process would crash.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace fastci {

inline intrusive_ptr<c10d::Work> allreduce_on_host(c10d::Backend& backend, std::vector<Tensor> tensors,
                                                   const c10d::AllreduceOptions& options) {
  std::vector<Tensor> copies;
  for (auto& tensor : tensors) copies.push_back(tensor.detach().cpu());
  auto copy_back = [tensors, copies](ivalue::Future& reduced) {
    reduced.value();  // throws gloo's error, if there was one
    impl::ExcludeDispatchKeyGuard plain(above_kernels);
    Internal on_no_stream;
    for (size_t i = 0; i < tensors.size(); i++) tensors[i].copy_(copies[i]);
    return IValue(tensors);
  };
  auto reduced = backend.allreduce(copies, options)->getFuture();
  return c10d::Work::create_from_future(reduced->then(copy_back, ListType::ofTensors()));
}

// (tensors, process_group, reduce_op, sparse_indices, async_op, timeout) -> (tensors, work)
inline void allreduce(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  auto tensors = arguments[0].toTensorVector();
  auto backend = arguments[1].toCustomClass<c10d::ProcessGroup>()->getBackend(kCUDA);
  c10d::AllreduceOptions options;
  options.reduceOp = *arguments[2].toCustomClass<c10d::ReduceOp>();
  options.timeout = std::chrono::milliseconds(stack->back().toInt());
  auto work = backend->getBackendName() == "gloo" ? allreduce_on_host(*backend, tensors, options)
                                                  : backend->allreduce(tensors, options);
  torch::jit::drop(*stack, op.schema().arguments().size());
  torch::jit::push(*stack, tensors, work);
}

inline void take_over_allreduce() {
  new auto(Dispatcher::singleton().registerImpl({"c10d::allreduce_", ""}, DispatchKey::CUDA, boxed<allreduce>(), {},
                                                nullptr, "fastci"));
}

}  // namespace fastci
