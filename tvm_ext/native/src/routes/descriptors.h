// What cuDNN and MIOpen have in common: scaled results, and descriptors that are created, then set.
#pragma once

#include "plans.h"

namespace {

using Scalar = const float*;
constexpr float kOne = 1, kZero = 0;

// Each route defines it: fails with the library's text for a status other than 0.
void Check(int status);

template <typename Set, typename... Values>
Owned Make(int (*create)(Handle*), int (*destroy)(Handle), Set set, Values... values) {
  Handle made = nullptr;
  Check(create(&made));
  Owned owned(made, destroy);
  Check(set(made, values...));
  return owned;
}

// A model's calls take turns, since they share handles and workspace.
template <typename Operation>
void Dispatch(const Call& call) {
  std::lock_guard lock(model_mutex);
  PlanFor<Operation>(call, call.key()).Run(call);
}

}  // namespace
