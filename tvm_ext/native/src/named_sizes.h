// From the shapes of a call's inputs to its plan, for a model with named sizes.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "manifest.h"

namespace tvm_ext {

using Sizes = std::vector<int64_t>;

struct Plan {
  std::vector<Sizes> shapes;  // The inputs', and then the outputs'.
  Sizes numbers;              // What the model's own function worked out; first the arena's bytes.
};

class NamedSizes {
 public:
  NamedSizes(const json::Object& manifest, void* planner, size_t length)
      : manifest_(manifest), planner_(reinterpret_cast<Planner>(planner)), length_(length) {
    for (const json::Object& size : Listed("sizes")) {
      names_.push_back(size.at("name").cast<std::string>());
      typical_.push_back(size.at("typical").cast<int64_t>());
    }
    for (const json::Object& port : Listed("inputs")) {
      Sizes& axes = inputs_.emplace_back();
      for (const auto& size : port.at("shape").cast<json::Array>()) {
        auto fixed = size.try_cast<int64_t>();
        axes.push_back(fixed ? *fixed : ~Position(size.cast<std::string>()));
      }
    }
    for (const json::Object& port : Listed("outputs")) {
      ranks_.push_back(port.at("shape").cast<json::Array>().size());
    }
  }

  Plan Typical() const {
    std::vector<Sizes> shapes = inputs_;
    for (Sizes& shape : shapes) {
      for (int64_t& size : shape) size = size < 0 ? typical_[~size] : size;
    }
    return For(shapes);
  }

  Plan For(const std::vector<Sizes>& shapes) const {
    Sizes values = Values(shapes);
    Plan plan{shapes, Sizes(length_)};
    if (int broken = planner_(values.data(), plan.numbers.data())) {
      json::Object rule = Listed("rules").at(broken - 1);
      std::string given;
      for (const auto& each : rule.at("names").cast<json::Array>()) {
        std::string name = each.cast<std::string>();
        given += " " + name + "=" + std::to_string(values[Position(name)]);
      }
      throw std::runtime_error("with" + given + ", " + rule.at("text").cast<std::string>());
    }
    auto next = plan.numbers.begin() + 1;
    for (size_t rank : ranks_) {
      plan.shapes.emplace_back(next, next + rank);
      next += rank;
    }
    return plan;
  }

 private:
  using Planner = int (*)(const int64_t* sizes, int64_t* plan);

  std::vector<json::Object> Listed(const char* key) const {
    std::vector<json::Object> found;
    for (const auto& each : manifest_.at(key).cast<json::Array>()) {
      found.push_back(each.cast<json::Object>());
    }
    return found;
  }

  int64_t Position(const std::string& name) const {
    size_t at = std::find(names_.begin(), names_.end(), name) - names_.begin();
    if (at == names_.size()) throw std::runtime_error("an input's size is the formula " + name);
    return at;
  }

  Sizes Values(const std::vector<Sizes>& shapes) const {
    Sizes values(names_.size());
    std::vector<bool> known(names_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      for (size_t axis = 0; axis < inputs_[i].size(); ++axis) {
        int64_t own = inputs_[i][axis], given = shapes[i][axis];
        if (own < 0 && !known[~own]) values[~own] = given, known[~own] = true;
        int64_t wanted = own < 0 ? values[~own] : own;
        if (given == wanted) continue;
        throw std::runtime_error("axis " + std::to_string(axis) + " of input " + std::to_string(i) +
                                 " is " + std::to_string(given) + ", but must be " +
                                 (own < 0 ? names_[~own] + "=" : "") + std::to_string(wanted));
      }
    }
    return values;
  }

  json::Object manifest_;
  Planner planner_;
  size_t length_;
  std::vector<std::string> names_;
  Sizes typical_;
  std::vector<Sizes> inputs_;  // A fixed size, or the complement of a name's position.
  std::vector<size_t> ranks_;
};

}  // namespace tvm_ext
