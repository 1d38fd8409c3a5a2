// The tensors among an operator's arguments.
#pragma once

#include "python.h"

namespace fastci {

template <class F>
void map_tensors(IValue& value, const F& change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
      if (list.get(i).isTensor()) list.set(i, change(list.get(i).toTensor()));
    value = list;
  }
}

template <class F>
void visit_tensors(const IValue& value, const F& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (auto& each : value.toListRef()) visit_tensors(each, visit);
  }
}

inline bool is_written(const Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

inline IValue* arguments_of(const OperatorHandle& op, Stack* stack) {
  return stack->data() + stack->size() - op.schema().arguments().size();
}

// And the allocator, in the case of set_ and resize_.
inline bool touches_only_metadata(const OperatorHandle& op) {
  auto& [name, overload] = op.operator_name();
  auto& returns = op.schema().returns();
  bool is_view = returns.size() == 1 && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return is_view || name == "aten::resize_" || name == "aten::is_set_to" || (name == "aten::set_" && !overload.empty());
}

// It is dense, and its memory is there to be read.
inline bool has_values(const Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != kStrided || tensor.is_nested() || !tensor.has_storage()) return false;
  auto storage = tensor.storage().unsafeGetStorageImpl();
  bool is_plain = (tensor.is_cuda() || tensor.is_cpu()) && !tensor.key_set().has_any(python_ks | functorch_transforms_ks) &&
                  !tensor.key_set().has(DispatchKey::Functionalize);
  return is_plain && storage->_mutable_data_ptr_no_checks().get() && tensor.numel();
}

}  // namespace fastci
