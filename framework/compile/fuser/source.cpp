#include "rhea/framework/compile/fuser/source.h"

#include <unordered_set>

#include "rhea/framework/base/text.h"
#include "rhea/framework/compile/fuser/prelude.h"

namespace rhea::fuser {

Axes::Axes(const Group& group) {
  for (const Expr& node : loads_of(group.values())) operands.push_back(node->tensor);
  for (const Group::Result& result : group.results) operands.push_back(result.target);
  strides.resize(operands.size());
  const Shape& domain = group.domain;
  const bool keeps_columns = group.reduces() || group.sums_rows() || domain.back() == 1;
  for (int64_t back = 1; back <= std::ssize(domain); ++back) {
    const int64_t size = domain[domain.size() - back];
    const auto stride = [&](size_t t) {
      return back > operands[t].dim() || operands[t].size(-back) == 1 ? 0 : operands[t].stride(-back);
    };
    bool merges = sizes.size() > (keeps_columns ? 1 : 0) && sizes.back() * size <= kLongestAxis;
    for (size_t t = 0; merges && t < operands.size(); ++t) merges = stride(t) == strides[t].back() * sizes.back();
    if (merges || (size == 1 && back > 1)) {
      sizes.back() *= size;
      continue;
    }
    sizes.push_back(size);
    for (size_t t = 0; t < operands.size(); ++t) strides[t].push_back(stride(t));
  }
  if (sizes.size() > 1) return;
  sizes.push_back(1);
  for (Shape& steps : strides) steps.push_back(0);
}

namespace {

/// Writes one kernel. It passes over a row's columns once for each reduction and once for the results. `general` loops,
/// and computes again what each pass needs; `fast` has all its columns at hand, and keeps what earlier passes computed.
class Writer {
 public:
  Writer(const Group& group, int64_t axes, bool fast)
      : group_(group), axes_(axes), fast_(fast), order_(in_order(group.values())) {
    for (const Expr& node : order_) {
      names_[node.get()] = "v" + std::to_string(names_.size());
      if (node->op == "load") places_[node.get()] = loads_++;
      if (node->op == "scalar") places_[node.get()] = scalars_++;
    }
  }

  std::string write() {
    line("extern \"C\" __global__ void __launch_bounds__(", kMostThreads, ") ", kind(),
         "(const __grid_constant__ Args<", axes_, ", ", loads_ + group_.results.size(), ", ", scalars_, "> args) {");
    line("using Place = Row<", axes_, ">;");
    line("constexpr int N = ", fast_ ? kPerThread : 1, ";");
    line("const unsigned tiles = ", group_.reduces() ? "1" : "args.tiles", ", start = blockIdx.x % tiles * args.span;");
    line(
        "const unsigned own = blockIdx.x / tiles * blockDim.y + threadIdx.y, stride = gridDim.x / tiles * blockDim.y;");
    for_each_sum([&](size_t r, const Expr& value) { line(value->type, " sums", r, "[N] = {};"); });
    line("unsigned number = own, round = 0;");
    line(group_.sums_rows() ? "for (; number - threadIdx.y < args.rows; number += stride, ++round) {" : "{");
    line("Place row(args, number, start, ", fast_ ? kPack : 1, ");");
    for (const Expr& node : order_) {
      if (node->op == "load" && (fast_ || !node->is_wide())) define(node);
      if (node->op == "load" && fast_ && node->is_wide() && group_.sums_rows())  // Such a block takes many rows.
        line("Place(args, number + stride, start, ", kPack, ").prefetch<", node->tensor.scalar_type(), ">(",
             operand(node), ");");
    }
    for (const Expr& node : order_) {
      if (!node->is_wide()) define(node);
    }
    write_results();
    line("}");
    for_each_sum([&](size_t r, const Expr& value) {
      line("{ Place row(args, 0, start, ", kPack, ");");
      line("row.store_fast<", value->type, ">({(char*)", partial_sums(r, value), "}, sums", r, "); }");
    });
    line("}");
    return std::move(out_).str();
  }

 private:
  template <class... Words>
  void line(const Words&... words) {
    (out_ << ... << words) << '\n';
  }

  const char* kind() const { return fast_ ? "fast" : "general"; }
  std::string operand(size_t place) const { return "args.tensors[" + std::to_string(place) + "]"; }
  std::string operand(const Expr& load) const { return operand(places_.at(load.get())); }
  std::string use(const Expr& node) const { return names_.at(node.get()) + (node->is_wide() ? "[i]" : ""); }

  /// This thread's row of a result's partial sums.
  std::string partial_sums(size_t r, const Expr& value) const {
    return str("((", value->type, "*)", operand(loads_ + r), ".data + own * args.columns)");
  }

  /// The sums over rows that are kept in registers.
  void for_each_sum(const std::function<void(size_t, const Expr&)>& action) const {
    for (size_t r = 0; fast_ && r < group_.results.size(); ++r) {
      if (group_.results[r].sums_rows) action(r, group_.results[r].value);
    }
  }

  void pass(const Exprs& needed, const std::function<void()>& body) {
    const auto before = defined_;
    if (!fast_) line("for (row.column = start + threadIdx.x; row.column < row.end; row.column += blockDim.x) {");
    for (const Expr& node : needed) define(node);
    body();
    if (fast_) return;
    line("}");
    defined_ = before;
  }

  void define(const Expr& node) {
    if (!defined_.insert(node.get()).second) return;
    const std::string& name = names_.at(node.get());
    if (node->op == "scalar") {
      line("const ", node->type, " ", name, " = args.scalars[", places_.at(node.get()), "].",
           lowercase(str(node->type))[0], ";");
    } else if (node->op == "load" && node->is_wide()) {
      line("const auto ", name, " = row.load_", kind(), "<", node->tensor.scalar_type(), ">(", operand(node), ");");
    } else if (node->op == "load") {
      line("const auto ", name, " = widen(*row.of<", node->tensor.scalar_type(), ">(", operand(node), "));");
    } else if (node->is_reduction()) {
      define_reduction(node, name);
    } else {
      std::string bindings;
      for (size_t i = 0; i < node->args.size(); ++i) {
        define(node->args[i]);
        bindings += std::string("const auto ") + "abc"[i] + " = " + use(node->args[i]) + "; ";
      }
      line(node->type, " ", name, node->is_wide() ? "[N]; EACH { " : "; { ", bindings, use(node), " = ",
           primitive(node->op).source, "; }");
    }
  }

  void define_reduction(const Expr& node, const std::string& name) {
    line("const auto combine_", name, " = [](", node->type, " a, ", node->type, " b) { return ",
         primitive(node->op).source, "; };");
    const std::string nothing = node->op == "sum" ? str(node->type, "(0)") : str("lowest<", node->type, ">()");
    line(node->type, " ", name, " = ", nothing, ";");
    pass(node->args, [&] {
      line(name, " = row.fold_", kind(), "(", name, ", ", names_.at(node->args[0].get()), ", combine_", name, ");");
    });
    line("__shared__ ", node->type, " shared_", name, "[2][16];");
    line(name, " = reduce(", name, ", ", nothing, ", shared_", name, ", round, combine_", name, ");");
  }

  void write_results() {
    const auto is_wide = [](const Tensor& target) { return target.dim() > 0 && target.size(-1) != 1; };
    pass(group_.values(), [&] {
      for (size_t r = 0; r < group_.results.size(); ++r) {
        const auto& [value, target, sums_rows] = group_.results[r];
        const std::string& name = names_.at(value.get());
        if (sums_rows && fast_) {
          line("if (row.exists) EACH sums", r, "[i] += ", use(value), ";");
        } else if (sums_rows) {
          line("EACH ", partial_sums(r, value), "[row.column] += ", use(value), ";");
        } else if (is_wide(target)) {
          line("row.store_", kind(), "<", target.scalar_type(), ">(", operand(loads_ + r), ", ",
               value->is_wide() ? name : str("Same<", value->type, ">{", name, "}"), ");");
        }
      }
    });
    for (size_t r = 0; r < group_.results.size(); ++r) {
      const auto& [value, target, sums_rows] = group_.results[r];
      if (is_wide(target)) continue;
      line("if (row.exists && start + threadIdx.x == 0) put(row.of<", target.scalar_type(), ">(", operand(loads_ + r),
           "), ", use(value), ");");
    }
  }

  const Group& group_;
  int64_t axes_;
  bool fast_;
  Exprs order_;
  size_t loads_ = 0, scalars_ = 0;
  std::unordered_map<Node*, std::string> names_;
  std::unordered_map<Node*, size_t> places_;
  std::unordered_set<Node*> defined_;
  std::ostringstream out_;
};

}  // namespace

std::string kernel_source(const Group& group, const Axes& axes) {
  return Writer(group, axes.leading(), true).write() + '\n' + Writer(group, axes.leading(), false).write();
}

std::string whole_source(const std::string& kernels) { return str(kPrelude, '\n', kernels); }

}  // namespace rhea::fuser
