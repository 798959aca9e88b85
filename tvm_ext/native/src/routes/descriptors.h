// What cuDNN and MIOpen have in common: scaled results, and descriptors that are created, then set.
//
// Handles and descriptors are never destroyed: the driver may be gone by the time that they would.
#pragma once

#include "route.h"

namespace {

using Scalar = const float*;
constexpr float kOne = 1, kZero = 0;

// Each route defines it: fails with the library's text for a status other than 0.
void Check(int status);

template <typename Set, typename... Values>
Handle Make(int (*create)(Handle*), Set set, Values... values) {
  Handle made = nullptr;
  Check(create(&made));
  Check(set(made, values...));
  return made;
}

}  // namespace
