#include "optim/update_rule.h"

#include <array>

#include "core/named_table.h"
#include "optim/rules/adamw.h"
#include "optim/rules/muon.h"

namespace mantissa {
namespace {

struct Row {
  std::string_view name;
  std::unique_ptr<UpdateRule> (*make)(const OptimizerOptions&, Device);
};

template <class Rule>
std::unique_ptr<UpdateRule> make(const OptimizerOptions& options, Device device) {
  return std::make_unique<Rule>(options, device);
}

constexpr std::array kRules{Row{"adamw", make<AdamWRule>}, Row{"muon", make<MuonRule>}};

}  // namespace

std::unique_ptr<UpdateRule> UpdateRule::named(std::string_view name, const OptimizerOptions& options,
                                              Device device) {
  return row_named(kRules, name, "`optimizer`").make(options, device);
}

}  // namespace mantissa
