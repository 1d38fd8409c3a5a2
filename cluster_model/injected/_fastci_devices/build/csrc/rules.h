// Applies `cuda_table.h`, the table of where CUDA's kernels differ from the CPU's.
#pragma once

#include <torch/csrc/api/include/torch/version.h>

#include <unordered_map>

#include "widening.h"

namespace fastci {

struct Row {
  enum Kind {
    absent,            // CUDA has no such kernel
    any_scalar,        // these arguments may be scalars on another GPU
    has,               // only CUDA has these types; the text lists its results' types, with {} for the call's
    lacks,             // only the CPU has these types; the text is the error
    no_cpu_scalar,     // these arguments cannot be the CPU's scalars; the text, if any, is the error
    nondeterministic,  // on floats; the text is the kernel's name
    same_type,         // these arguments must be of the call's type
  };

  Kind kind;
  std::string_view operators, subjects, text;
  int first_minor = 0, last_minor = 99;  // of torch 2

  static const Row all[];
};

inline const Row Row::all[] = {
#include "cuda_table.h"
};

inline std::vector<std::string_view> words(std::string_view text) {
  std::vector<std::string_view> found;
  for (size_t start = 0, end; start < text.size(); start = end + 1)
    found.push_back(text.substr(start, (end = std::min(text.find(' ', start), text.size())) - start));
  return found;
}

inline std::string filled(std::string_view text, const std::string& value) {
  auto gap = text.find("{}");
  return gap == text.npos ? std::string(text) : std::string(text).replace(gap, 2, value);
}

inline ScalarType type_named(std::string_view name) {
  for (int type = 0; type < NumScalarTypes; type++)
    if (name == toString(ScalarType(type))) return ScalarType(type);
  return ScalarType::Undefined;
}

// Those of one operator.
class Rules {
 public:
  explicit Rules(const OperatorHandle& op) : promotes_(op.hasTag(at::Tag::pointwise)) {
    static auto& rows = by_operator();
    auto name = toString(op.operator_name());
    for (auto [row, end] = rows.equal_range(std::string_view(name).substr(strlen("aten::"))); row != end; row++)
      add(op.schema(), *row->second);
    if (!rules_.empty()) dtype_ = op.schema().argumentIndexWithName("dtype");
  }

  void run(const OperatorHandle& op, Stack* stack, Kernel* kernel) const {
    if (rules_.empty()) return kernel(op, stack);
    auto arguments = arguments_of(op, stack);
    auto call = summarise(op, arguments);
    const Row* widened = nullptr;
    for (auto& rule : rules_) {
      if (rule.row->kind == Row::has) {
        if (rule.type == call.type) widened = rule.row;
      } else if (rule.row->kind == Row::any_scalar) {
        fetch_scalar(arguments[*rule.argument], call.device);
      } else if (!is_generated) {
        rule.argument ? check_argument(*rule.row, arguments[*rule.argument], call) : check_call(op, rule, call);
      }
    }
    widened ? run_lowered(op, stack, [&] { widen(op, stack, call.type, *widened); }) : kernel(op, stack);
  }

 private:
  struct Rule {
    const Row* row;
    std::optional<int> argument;
    std::optional<ScalarType> type;
  };

  struct Summary {
    ScalarType type = ScalarType::Undefined;  // that the kernel is chosen by
    Device device = gpu();
    bool is_empty = false;  // so that no kernel is launched
  };

  static std::unordered_multimap<std::string_view, const Row*>& by_operator() {
    auto& rows = *new std::unordered_multimap<std::string_view, const Row*>;
    for (auto& row : Row::all)
      if (row.first_minor <= TORCH_VERSION_MINOR && TORCH_VERSION_MINOR <= row.last_minor)
        for (auto name : words(row.operators)) rows.emplace(name, &row);
    return rows;
  }

  void add(const FunctionSchema& schema, const Row& row) {
    if (row.subjects.empty()) rules_.push_back({&row});
    for (auto subject : words(row.subjects)) {
      if (row.kind == Row::has || row.kind == Row::lacks)
        rules_.push_back({&row, {}, type_named(subject)});
      else if (auto index = schema.argumentIndexWithName(subject))
        rules_.push_back({&row, index});
    }
  }

  // torch's own promotion raises for types that some of these operators take, such as a float8 and its mask.
  static auto precedence(const Tensor& tensor) {
    int category = tensor.is_complex() ? 3 : tensor.is_floating_point() ? 2 : tensor.dtype() != kBool;
    return std::tuple(category, tensor.dim() > 0, tensor.element_size());
  }

  Summary summarise(const OperatorHandle& op, const IValue* arguments) const {
    Summary call;
    const Tensor *lead = nullptr, *placed = nullptr;
    auto value = arguments;
    for (auto& argument : op.schema().arguments())
      visit_tensors(*value++, [&](const Tensor& tensor) {
        if (!lead || (promotes_ && !argument.is_out() && precedence(tensor) > precedence(*lead))) lead = &tensor;
        call.is_empty |= !tensor.numel() && !argument.is_out();
        if (tensor.is_cuda() && (!placed || (!placed->dim() && tensor.dim()))) placed = &tensor;
      });
    if (lead) call.type = lead->scalar_type();
    if (placed) call.device = placed->device();
    if (dtype_ && !arguments[*dtype_].isNone()) call.type = arguments[*dtype_].toScalarType();
    return call;
  }

  static void check_call(const OperatorHandle& op, const Rule& rule, const Summary& call) {
    auto& row = *rule.row;
    TORCH_CHECK_NOT_IMPLEMENTED(row.kind != Row::absent, "Could not run '", op.operator_name(),
                                "' with arguments from the 'CUDA' backend.");
    if (call.is_empty) return;
    if (row.kind == Row::lacks)
      TORCH_CHECK_NOT_IMPLEMENTED(rule.type != call.type, filled(row.text, toString(call.type)));
    if (row.kind == Row::nondeterministic && (isFloatingType(call.type) || isComplexType(call.type)))
      at::globalContext().alertNotDeterministic(row.text);
  }

  static void fetch_scalar(IValue& value, Device device) {
    if (!value.isTensor()) return;
    if (auto& tensor = value.toTensor(); tensor.is_cuda() && !tensor.dim() && tensor.device() != device)
      value = tensor.to(device);
  }

  static void check_argument(const Row& row, const IValue& value, const Summary& call) {
    visit_tensors(value, [&](const Tensor& tensor) {
      if (row.kind == Row::same_type) {
        TORCH_CHECK(tensor.scalar_type() == call.type, "expected scalar type ", call.type, " but found ",
                    tensor.scalar_type());
      } else if (tensor.is_cpu() && !tensor.dim()) {
        TORCH_CHECK(row.text.empty(), filled(row.text, call.device.str()));
        check_same_device(call.device, tensor.device());
      }
    });
  }

  static void widen(const OperatorHandle& op, Stack* stack, ScalarType narrow, const Row& row) {
    run_widened(op, stack, [&](const Argument& argument, ScalarType type) {
      if (argument.name() == "indices") return type;
      return type == narrow || type == kComplexHalf || is_half(type) ? wider(type) : type;
    });
    auto types = words(row.text);
    auto& returns = op.schema().returns();
    auto result = stack->end() - returns.size();
    for (size_t i = 0; i < std::min(returns.size(), types.size()); i++)
      if (!is_written(returns[i]) && result[i].isTensor() && result[i].toTensor().defined())
        result[i] = result[i].toTensor().to(types[i] == "{}" ? narrow : type_named(types[i]));
  }

  std::vector<Rule> rules_;
  std::optional<int> dtype_;
  bool promotes_;
};

}  // namespace fastci
