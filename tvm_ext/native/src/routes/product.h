// A stack of matrix products, as schedules/libraries/products.py describes it.
#pragma once

#include "route.h"

namespace {

struct Factor {
  int64_t offset, period, step, stride, transposed;

  Factor(const Call& call, int at)
      : offset(call.number(at)),
        period(call.number(at + 1)),
        step(call.number(at + 2)),
        stride(call.number(at + 3)),
        transposed(call.number(at + 4)) {}

  int64_t Start(int64_t matrix) const { return offset + matrix % period * step; }
};

// Tensors: the two factors, and the result, which is plain. The route's own numbers follow these.
struct Product {
  static constexpr int kCount = 14;
  int64_t batch, rows, depth, columns;
  Factor left, right;

  explicit Product(const Call& call)
      : batch(call.number(0)),
        rows(call.number(1)),
        depth(call.number(2)),
        columns(call.number(3)),
        left(call, 4),
        right(call, 9) {}
};

}  // namespace
