// What a route keeps from call to call, until its model is unloaded.
#pragma once

#include <map>

#include "route.h"

namespace {

// What a library has prepared for one operation on one shape.
struct Plan {
  virtual ~Plan() = default;
};

// Each route defines it: what its plans have in common, such as the library's handles.
struct Common;

struct Kept {
  std::shared_ptr<Common> common;
  std::map<Key, std::unique_ptr<Plan>> plans;
};

// Guards `kept`.
std::mutex model_mutex;
Kept* const kept = new Kept;

// At exit nothing is freed: other threads may still be in a call, and a GPU's driver may be gone.
// exit() destroys globals before it runs a file's destructor functions, and dlclose() after.
bool exiting = false;
struct ExitNotice {
  ~ExitNotice() { *static_cast<volatile bool*>(&exiting) = true; }
} exit_notice;

__attribute__((destructor)) void FreeOnUnload() {
  if (!exiting) delete kept;
}

// The plan for `key`, which the first such call makes. The caller holds `model_mutex`.
template <typename Operation, typename Shared = Common>
Operation& PlanFor(const Call& call, Key key) {
  static char operation;
  key.push_back(reinterpret_cast<intptr_t>(&operation));
  if (!kept->common) kept->common.reset(new Shared);
  std::unique_ptr<Plan>& plan = kept->plans[key];
  if (!plan) plan = std::make_unique<Operation>(call);
  return static_cast<Operation&>(*plan);
}

}  // namespace
