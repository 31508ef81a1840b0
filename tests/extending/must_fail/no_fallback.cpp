// expect: this back end has no fallback
#include "stagecraft/dispatch/planner.hpp"
#include "stagecraft/graph/list.hpp"
#include "stagecraft/ops/custom.hpp"

using namespace stagecraft;

struct npu : backend_tag {
  struct step {};
  static constexpr std::string_view name = "npu";
};

struct forms {
  static constexpr fixed_string name = "mine";

  void operator()(native /*on*/, const op_data& /*data*/) const {}
#ifndef FAULT
  void operator()(npu /*on*/, const op_data& /*data*/) const {}
#endif
};

tensor lower_it(planner<npu>& plan) { return custom<"x", "y", forms>().lower(plan, {}); }
