// The backend that stands in for ProcessGroupNCCL, inside torch's own ProcessGroup. It makes the
// original's checks, reduces every call to lists of inputs and outputs, and hands those to `nccl.py`.
#pragma once

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "device.h"
#include "stream_races.h"

namespace fastci {
using Tensors = std::vector<Tensor>;
using WorkPtr = intrusive_ptr<c10d::Work>;

class NcclWork : public c10d::Work {
 public:
  NcclWork(int64_t group, std::vector<int64_t> works, Tensors results, Device device, bool is_barrier)
      : group_(group), works_(std::move(works)), results_(std::move(results)), device_(device), is_barrier_(is_barrier) {
    std::lock_guard held(watch_lock);
    done_ = order.of_group(group).clock;
  }

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    finish(timeout == kNoTimeout ? "stream" : "host");
    come_after(/*on_host=*/timeout != kNoTimeout || is_barrier_);
    c10d::Work::synchronize();  // lets go of the tensors that functional collectives registered
    return true;
  }
  void synchronize() override { wait(); }
  void blockCurrentStream() { wait(); }  // an override, except in older releases
  bool isCompleted() override { return finish("nothing") && (come_after(/*on_host=*/true), true); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return results_; }

  // A stream of its own waits, and whoever uses the future follows that stream.
  intrusive_ptr<ivalue::Future> getFuture() override {
    auto device = results_.empty() ? gpu() : results_[0].device();
    StreamGuard aside(Guard().getStreamFromGlobalPool(device, false));
    wait();
    bool has_order = host_is_ahead || training_is_checked;
    auto future = make_intrusive<ivalue::Future>(ListType::ofTensors(), std::vector<Device>(has_order, device));
    future->markCompleted(results_);
    return future;
  }

 private:
  bool finish(const char* blocks) { return call_python("wait", {group_, works_, blocks}).toBool(); }

  void come_after(bool on_host) {
    std::lock_guard held(watch_lock);
    auto &queue = order.of_group(group_), &waiter = order.current_on(device_);
    queue.waited_for = std::max(queue.waited_for, done_.ticks[queue.index]);
    waiter.clock.join(done_);
    if (on_host) order.host_waits_for(is_barrier_ ? waiter.clock : done_);
  }

  int64_t group_;
  std::vector<int64_t> works_;
  Tensors results_;
  Device device_;
  bool is_barrier_;
  Clock done_;
};

class Nccl : public c10d::Backend {
 public:
  Nccl(int64_t group, int rank, int size) : Backend(rank, size), group_(group) {}

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  void setTimeout(std::chrono::milliseconds) {}  // an override, except in older releases
  void waitForPendingWorks() override {}
  void enableCollectivesTiming() override {}
  void abort() override { call_python("abort", {group_}); }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    return work(std::exchange(batch_, std::nullopt).value_or(std::vector<int64_t>()), {});
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    Tensors on_chosen_gpu;
    if (!options.device_ids.empty()) on_chosen_gpu.push_back(at::empty({0}, Device(kCUDA, options.device_ids[0])));
    return work({issue("barrier", on_chosen_gpu, {})}, {});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return work({issue("broadcast", {only(tensors)}, tensors, options.rootRank)}, tensors);
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return work({issue("all_reduce", {only(tensors)}, tensors, {}, options.reduceOp)}, tensors);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    TORCH_CHECK_VALUE(!tensors.empty(), "Tensor list must be nonempty");
    for (auto& tensor : tensors) {
      on_gpu(tensor);
      TORCH_CHECK_TYPE(tensor.dtype() == tensors[0].dtype(), "Tensors must have identical type");
      TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
      TORCH_CHECK_VALUE(tensor.device() == tensors[0].device(), "Expected list of tensors on the same device");
    }
    return each(tensors, tensors,
                [&](auto& tensor, auto&) { return issue("all_reduce", {tensor}, {tensor}, {}, options.reduceOp); });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return work({issue("reduce", {only(tensors)}, tensors, options.rootRank, options.reduceOp)}, tensors);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return work({issue("all_gather", {only(inputs)}, outputs.at(0))}, outputs.at(0));
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors inputs{contiguous(input)}, outputs{contiguous(output)};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return each(outputs, inputs, [&](auto& output, auto& input) {
      TORCH_CHECK_TYPE(output.dtype() == input.dtype(), "output tensor must have the same type as input tensor");
      TORCH_CHECK_VALUE(output.numel() == input.numel() * size_,
                        "output tensor size must be equal to world_size times input tensor size");
      return issue("all_gather_single", {input}, {output});
    });
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return work({issue("reduce_scatter", inputs.at(0), {only(outputs)}, {}, options.reduceOp)}, outputs);
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return each(outputs, inputs, [&](auto& output, auto& input) {
      TORCH_CHECK_TYPE(output.dtype() == input.dtype(), "input tensor must be the same type as the output tensor.");
      TORCH_CHECK_VALUE(input.numel() == output.numel() * size_,
                        "input tensor must be the same size as output size times world size");
      return issue("reduce_scatter_single", {input}, {output}, {}, options.reduceOp);
    });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    for (auto tensors : {&outputs, &inputs})
      for (auto& tensor : *tensors)
        TORCH_CHECK(contiguous(tensor).device() == outputs.at(0).device(), "Tensors must be on the same device");
    return work({issue("all_to_all", inputs, outputs)}, outputs);
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const c10d::AllToAllOptions&) override {
    return work({issue("all_to_all", split_rows(input, input_rows), split_rows(output, output_rows))}, {output});
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    auto gathered = list_at_root("gather", outputs, only(inputs), options.rootRank);
    return work({issue("gather", inputs, gathered, options.rootRank)}, gathered);
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    auto scattered = list_at_root("scatter", inputs, single(outputs), options.rootRank);
    return work({issue("scatter", scattered, outputs, options.rootRank)}, outputs);
  }

  // NCCL ignores tags.
  WorkPtr send(Tensors& tensors, int peer, int) override {
    return work({issue("send", {transferable(tensors)}, {}, peer)}, tensors);
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    return work({issue("recv", {}, {transferable(tensors)}, peer)}, tensors);
  }

  WorkPtr recvAnysource(Tensors&, int) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "ProcessGroupNCCL does not support recvAnysource");
  }

 private:
  static const Tensor& on_gpu(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
    return tensor;
  }

  static const Tensor& contiguous(const Tensor& tensor) {
    TORCH_CHECK_VALUE(on_gpu(tensor).is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
    return tensor;
  }

  static const Tensor& single(const Tensors& tensors) {
    TORCH_CHECK(tensors.size() == 1, "Expecting one tensor only but got multiple");
    return on_gpu(tensors[0]);
  }

  static const Tensor& only(const Tensors& tensors) { return contiguous(single(tensors)); }

  static const Tensor& transferable(const Tensors& tensors) {
    TORCH_CHECK_VALUE(single(tensors).is_non_overlapping_and_dense(), "Tensors for P2P must be non-overlapping and dense");
    return tensors[0];
  }

  Tensors list_at_root(const char* name, const std::vector<Tensors>& lists, const Tensor& own, int64_t root) const {
    auto refuse = [&](const std::string& why) { TORCH_CHECK_VALUE(false, "ProcessGroupNCCL::", name, ": ", why); };
    c10d::assertRootRank(refuse, root, size_);
    if (rank_ != root) {
      if (!lists.empty()) refuse("requires an empty list on non-root");
      return {};
    }
    if (lists.size() != 1 || std::ssize(lists[0]) != size_) refuse(str("requires a list with ", size_, " tensors."));
    c10d::assertTypeAndSizesMatch(refuse, lists[0], own.options(), own.sizes());
    return lists[0];
  }

  Tensors split_rows(const Tensor& tensor, const std::vector<int64_t>& rows) const {
    c10d::checkSplitSizes(rows, contiguous(tensor), size_);
    return rows.empty() ? tensor.detach().tensor_split(size_) : tensor.detach().split_with_sizes(rows);
  }

  int64_t issue(const char* name, const Tensors& inputs, const Tensors& outputs, std::optional<int64_t> peer = {},
                const std::optional<c10d::ReduceOp>& reduction = {}) {
    IValue op, factor;
    if (reduction) {
      op = int64_t{reduction->op_};
      if (auto premul = dynamic_cast<c10d::NCCLPreMulSumSupplement*>(reduction->supplement_.get()))
        factor = premul->tensor_factor.defined() ? premul->tensor_factor.item<double>() : premul->double_factor;
    }
    issued_++;
    std::string_view call = name;
    is_barrier_ = call == "barrier";
    auto& placed = inputs.empty() ? outputs : inputs;
    device_ = placed.empty() || !placed[0].is_cuda() ? gpu() : placed[0].device();
    bool keeps_own_values = call == "all_reduce" || call == "reduce" || (call == "broadcast" && peer == rank_);
    watch_collective(group_, device_, name, inputs, outputs, keeps_own_values);
    auto place_in_batch = batch_ ? IValue(int64_t{std::ssize(*batch_)}) : IValue();
    return call_python("issue", {group_, name, inputs, outputs, peer, op, factor, place_in_batch}).toInt();
  }

  // The operations of a batch are waited for together, through the work that ends it.
  WorkPtr work(std::vector<int64_t> works, Tensors results) {
    if (batch_) {
      batch_->insert(batch_->end(), works.begin(), works.end());
      works.clear();
    }
    return make_intrusive<NcclWork>(group_, std::move(works), std::move(results), device_, is_barrier_);
  }

  template <class F>
  WorkPtr each(const Tensors& outputs, const Tensors& inputs, const F& issue_one) {
    std::vector<int64_t> works;
    for (size_t i = 0; i < inputs.size(); i++) works.push_back(issue_one(outputs.at(i), inputs[i]));
    return work(std::move(works), outputs);
  }

  int64_t group_;
  uint64_t issued_ = 0;
  Device device_ = gpu();  // these two are of the last operation
  bool is_barrier_ = false;
  std::optional<std::vector<int64_t>> batch_;
};

}  // namespace fastci
