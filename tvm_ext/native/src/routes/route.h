// What the library routes share. A route is linked into each model that uses it, and finds its
// library with dlopen, so building one needs neither the library nor its headers.
//
// A model's file is unloaded when the model is freed. So a route has no thread_local with a
// destructor, and leaves no pointer to its own code or data anywhere else.
#pragma once

#include <dlfcn.h>
#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Handle = void*;
using Key = std::vector<int64_t>;

[[noreturn]] inline void Fail(const std::string& message) { throw std::runtime_error(message); }

// A shared library: the file that `variable` names, or else the first of `sonames`.
class Library {
 public:
  Library(const char* variable, const std::vector<std::string>& sonames) {
    const char* named = variable ? std::getenv(variable) : nullptr;
    if (named && *named) {
      handle_ = dlopen(named, RTLD_NOW);
      return;
    }
    for (const std::string& soname : sonames) {
      if (!handle_) handle_ = dlopen(soname.c_str(), RTLD_NOW);
    }
  }
  Library(const char* variable, const std::vector<std::string>& sonames, const char* complaint)
      : Library(variable, sonames) {
    if (!handle_) Fail(complaint);
  }

  bool found() const { return handle_; }
  // This also searches the library's own dependencies.
  void* Optional(const char* name) const { return handle_ ? dlsym(handle_, name) : nullptr; }
  void* Required(const char* name) const {
    if (void* symbol = Optional(name)) return symbol;
    Fail(std::string("The library has no function ") + name + ". Install a newer release.");
  }

 private:
  Handle handle_ = nullptr;
};

// A member of a `Library` that points to one of its functions.
#define TVM_EXT_FUNCTION(Result, name, ...) \
  Result (*const name)(__VA_ARGS__) = reinterpret_cast<Result (*)(__VA_ARGS__)>(Required(#name))
#define TVM_EXT_OPTIONAL(Result, name, ...) \
  Result (*const name)(__VA_ARGS__) = reinterpret_cast<Result (*)(__VA_ARGS__)>(Optional(#name))

// One of a library's objects, with the function that destroys it.
struct Owned : std::unique_ptr<void, int (*)(Handle)> {
  Owned(Handle made = nullptr, int (*destroy)(Handle) = nullptr) : unique_ptr(made, destroy) {}
  operator Handle() const { return get(); }
};

// A kernel's arguments: tensors, and then whole numbers.
class Call {
 public:
  Call(const TVMFFIAny* values, int count) : values_(values), count_(count) {
    while (tensors_ < count && values[tensors_].type_index == kTVMFFIDLTensorPtr) ++tensors_;
  }

  int tensors() const { return tensors_; }
  const DLTensor& tensor(int at) const { return *static_cast<DLTensor*>(values_[at].v_ptr); }
  // The routes are called on whole buffers, so there is no offset to add.
  void* data(int at) const { return tensor(at).data; }
  void* out() const { return data(tensors_ - 1); }
  int64_t number(int at) const { return values_[tensors_ + at].v_int64; }
  DLDevice device() const { return tensor(0).device; }

  // Equal for calls that differ only in their tensors' contents.
  Key key() const {
    Key key{device().device_id, tensors_};
    for (int at = 0; at < tensors_; ++at) {
      key.push_back(tensor(at).dtype.bits);
      key.insert(key.end(), tensor(at).shape, tensor(at).shape + tensor(at).ndim);
    }
    for (int at = 0; at < count_ - tensors_; ++at) key.push_back(number(at));
    return key;
  }

 private:
  const TVMFFIAny* values_;
  int count_, tensors_ = 0;
};

// The numbers of a convolution, in the order of `calls.geometry`. The route's own follow them.
struct Geometry {
  static constexpr int kCount = 18;
  int64_t batch, in_channels, height, width, out_channels, out_height, out_width, kernel[2],
      strides[2], dilation[2], before[2], after[2], groups;

  explicit Geometry(const Call& call) {
    int64_t numbers[kCount];
    for (int at = 0; at < kCount; ++at) numbers[at] = call.number(at);
    static_assert(sizeof numbers == sizeof *this);
    std::memcpy(static_cast<void*>(this), numbers, sizeof numbers);
  }
};

// The process's one `T` of this name, for all models, which may not see each other's symbols. TVM's
// table of attributes holds it. Call this only to initialise a global, under the loader's lock.
template <typename T>
T& OneForTheProcess(const char* name) {
  TVMFFIByteArray text{name, std::strlen(name)};
  if (const TVMFFITypeAttrColumn* column = TVMFFIGetTypeAttrColumn(&text)) {
    return *static_cast<T*>(column->data[kTVMFFIOpaquePtr - column->begin_index].v_ptr);
  }
  TVMFFIAny value{};
  value.type_index = kTVMFFIOpaquePtr;
  value.v_ptr = new T;
  TVMFFITypeRegisterAttr(kTVMFFIOpaquePtr, &text, &value);
  return *static_cast<T*>(value.v_ptr);
}

// Each route defines how a call of one of its `Operation`s runs.
template <typename Operation>
void Dispatch(const Call& call);

template <typename Operation>
int Enter(const TVMFFIAny* values, int count) {
  try {
    Dispatch<Operation>(Call(values, count));
    return 0;
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
    return -1;
  }
}

}  // namespace

// The function that a kernel calls as `name`. `linking.direct_call` explains the empty call.
#define TVM_EXT_ROUTE(name, Operation)                                                     \
  extern "C" int __tvm_ffi_##name(void*, const TVMFFIAny* values, int count, TVMFFIAny*) { \
    return count ? Enter<Operation>(values, count) : 0;                                    \
  }
