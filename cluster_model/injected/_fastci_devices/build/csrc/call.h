// One operator call on the CPU's kernel. `lower` shows it CUDA arguments as CPU tensors, and `lift`
// tags its results as CUDA ones. No data is copied.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include "device.h"
#include "races.h"

namespace fastci {

class Call {
 public:
  std::optional<Device> device;  // where the call runs
  std::optional<Device> other;   // a second device among its arguments

  Tensor lower(const Tensor& tensor, bool writes) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      if (tensor.dim() > 0 || writes) other = tensor.device();  // a CPU scalar may be read anywhere
      return host_.emplace_back(tensor);
    }
    if (device && *device != tensor.device()) other = tensor.device();
    else device = tensor.device();
    if (tensor.is_sparse()) {
      auto cpu = at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(DispatchKey::SparseCPU), tensor.dtype());
      fill_sparse(cpu, tensor, [&](const Tensor& part) { return lower(part, writes); });
      return (writes ? written_sparse_ : read_sparse_).emplace_back(tensor, cpu).second;
    }
    // FSDP frees storage with resize_(0). A CPU kernel would crash the process on it.
    TORCH_CHECK(!tensor.numel() || tensor.storage().data() || tensor._is_zerotensor(),
                "CUDA error: an illegal memory access was encountered (the tensor's storage was freed)");
    in_flight.check(tensor, writes);
    for (auto& [cuda, cpu] : tensors_)
      if (cuda.is_same(tensor)) return cpu;
    return tensors_.emplace_back(tensor, alias(tensor, lower(tensor.storage()), DispatchKey::CPU)).second;
  }

  Tensor lift(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto pairs : {&tensors_, &read_sparse_, &written_sparse_})
      for (auto& [cuda, cpu] : *pairs)
        if (cpu.is_same(tensor)) return cuda;
    for (auto& argument : host_)
      if (argument.is_same(tensor)) return tensor;
    if (tensor.is_sparse()) {
      auto cuda = at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(DispatchKey::SparseCUDA), tensor.dtype());
      fill_sparse(cuda, tensor, [&](const Tensor& part) { return lift(part); });
      return cuda;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == kStrided && !tensor.is_quantized(),
                                "This needs a real GPU: simulated ones hold only dense and COO tensors");
    return alias(tensor, lift(tensor.storage()), DispatchKey::CUDA);
  }

  // A kernel may have reallocated or reshaped an `out=` argument.
  void write_back() {
    for (auto& [cuda, cpu] : storages_) {
      if (cuda.data() == cpu.data()) continue;
      auto grown = cpu.set_data_ptr(DataPtr(cpu.mutable_data(), kCPU));
      cuda.set_data_ptr_noswap(Block::on(cuda.device(), std::move(grown), cpu.nbytes()));
      cuda.set_nbytes(cpu.nbytes());
    }
    for (auto& [cuda, cpu] : tensors_) {
      auto self = cuda.unsafeGetTensorImpl();
      if (auto storage = lift(cpu.storage()); !storage.is_alias_of(cuda.storage()))
        self->set_storage_keep_dtype(storage);
      if (cuda.sizes() != cpu.sizes() || cuda.strides() != cpu.strides() ||
          cuda.storage_offset() != cpu.storage_offset())
        self->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
    }
    for (auto& [cuda, cpu] : written_sparse_) fill_sparse(cuda, cpu, [&](const Tensor& part) { return lift(part); });
  }

 private:
  template <class F>
  static void fill_sparse(const Tensor& to, const Tensor& from, const F& move) {
    auto target = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
    auto source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
    target->raw_resize_(source->sparse_dim(), source->dense_dim(), from.sizes());
    target->set_indices_and_values_unsafe(move(source->indices()), move(source->values()));
    target->set_coalesced(source->coalesced());
  }

  static Tensor alias(const Tensor& tensor, Storage storage, DispatchKey key) {
    DispatchKeySet keys(key);
    if (tensor._is_zerotensor()) keys = keys.add(DispatchKey::ZeroTensor);
    auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
    result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    result._set_conj(tensor.is_conj());
    result._set_neg(tensor.is_neg());
    return result;
  }

  // Arguments that share a storage must still share one, for the kernels' overlap checks.
  Storage lower(const Storage& storage) {
    for (auto& [cuda, cpu] : storages_)
      if (cuda.is_alias_of(storage)) return cpu;
    DataPtr borrowed(const_cast<void*>(storage.data()), kCPU);
    Storage cpu({}, storage.nbytes(), std::move(borrowed), GetCPUAllocator(), /*resizable=*/true);
    return storages_.emplace_back(storage, cpu).second;
  }

  Storage lift(const Storage& storage) {
    for (auto& [cuda, cpu] : storages_)
      if (cpu.is_alias_of(storage)) return cuda;
    if (storage.device().is_cuda()) return storage;  // two results share it
    storage.set_data_ptr_noswap(Block::on(*device, std::move(storage.mutable_data_ptr()), storage.nbytes()));
    storage.unsafeGetStorageImpl()->set_allocator(&device_memory);
    return storage;
  }

  SmallVector<std::pair<Storage, Storage>, 4> storages_;  // (CUDA, CPU)
  SmallVector<std::pair<Tensor, Tensor>, 4> tensors_, read_sparse_, written_sparse_;
  SmallVector<Tensor, 2> host_;
};

}  // namespace fastci
