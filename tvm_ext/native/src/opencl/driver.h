// The part of OpenCL 1.2 that the runtime calls. It is declared here and found with dlopen, so
// that building, also for another architecture, needs neither OpenCL's headers nor its loader.
#pragma once

#include <dlfcn.h>
#include <tvm/ffi/error.h>

#include <cstdint>
#include <cstdlib>
#include <string>

namespace tvm_ext::cl {

using Handle = void*;
using Status = int32_t;

// Python knows this kind of error as a `tvm_ext.Error`.
[[noreturn]] inline void Fail(const std::string& cause, const std::string& remedy) {
  throw tvm::ffi::Error("OpenCLError", cause + "\n" + remedy, "");
}

inline std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

enum : Status {
  kSuccess = 0,
  kAllocationFailure = -4,
  kOutOfResources = -5,
  kOutOfHostMemory = -6,
  kInvalidGroupSize = -54,
  kInvalidItemSize = -55,
};

enum : uint32_t {
  kPlatformName = 0x0902,
  kDeviceType = 0x1000,
  kComputeUnits = 0x1002,
  kMaxGroupSize = 0x1004,
  kMaxBufferSize = 0x1010,
  kImageSupport = 0x1016,
  kGlobalMemorySize = 0x101F,
  kLocalMemoryType = 0x1022,
  kLocalMemorySize = 0x1023,
  kDeviceName = 0x102B,
  kDeviceVendor = 0x102C,
  kDriverVersion = 0x102D,
  kDeviceExtensions = 0x1030,
  kNativeFloatWidth = 0x103A,
  kMaxImageTexels = 0x1040,
  kFourChannels = 0x10B5,
  kHalfChannel = 0x10DD,
  kFloatChannel = 0x10DE,
  kImageOfBuffer = 0x10F6,
  kProgramBinarySizes = 0x1165,
  kProgramBinaries = 0x1166,
  kProgramBuildLog = 0x1183,
  kKernelGroupSize = 0x11B0,
  kKernelLocalMemorySize = 0x11B2,
  kCommandStart = 0x1282,
  kCommandEnd = 0x1283,
};

constexpr uint64_t kCpuType = 2, kGpuType = 4, kAnyType = 0xFFFFFFFF;
constexpr uint64_t kReadWrite = 1, kReadOnly = 4, kProfiling = 2;
constexpr uint32_t kDedicatedLocalMemory = 1;

struct ImageFormat {
  uint32_t order, type;
};

struct ImageShape {
  uint32_t kind;
  size_t width, unused[5];
  uint32_t levels, samples;
  Handle buffer;
};

// The trailing (count, events, event) of every command.
#define TVM_EXT_CL_WAITS uint32_t, const Handle*, Handle*
// The trailing (capacity, value, size) of every query.
#define TVM_EXT_CL_ANSWER size_t, void*, size_t*

class Driver {
  Handle library_ = Open();

  static Handle Open() {
    if (std::string named = Variable("TVM_EXT_OPENCL_LIBRARY"); !named.empty()) {
      if (Handle library = dlopen(named.c_str(), RTLD_NOW)) return library;
      Fail(std::string("Cannot load the OpenCL library: ") + dlerror() + ".",
           "Correct TVM_EXT_OPENCL_LIBRARY, or unset it to use the system's loader.");
    }
    // A preloaded one, such as a debugger's, comes first.
    if (dlsym(RTLD_DEFAULT, "clGetPlatformIDs")) return RTLD_DEFAULT;
    for (const char* name : {"libOpenCL.so.1", "libOpenCL.so", "libmali.so"}) {
      if (Handle library = dlopen(name, RTLD_NOW)) return library;
    }
    Fail("There is no OpenCL loader: libOpenCL.so.1 was not found.",
         "Run: apt install ocl-icd-libopencl1, or name your GPU's library in "
         "TVM_EXT_OPENCL_LIBRARY.");
  }

  void* Find(const char* name) const {
    if (void* function = dlsym(library_, name)) return function;
    Fail(std::string("The OpenCL library has no ") + name + ".",
         "Use a driver for OpenCL 1.2 or later; TVM_EXT_OPENCL_LIBRARY names one.");
  }

 public:
#define TVM_EXT_CL(Result, name, ...) \
  Result (*const name)(__VA_ARGS__) = reinterpret_cast<Result (*)(__VA_ARGS__)>(Find("cl" #name))
  TVM_EXT_CL(Status, GetPlatformIDs, uint32_t, Handle*, uint32_t*);
  TVM_EXT_CL(Status, GetPlatformInfo, Handle, uint32_t, TVM_EXT_CL_ANSWER);
  TVM_EXT_CL(Status, GetDeviceIDs, Handle, uint64_t, uint32_t, Handle*, uint32_t*);
  TVM_EXT_CL(Status, GetDeviceInfo, Handle, uint32_t, TVM_EXT_CL_ANSWER);
  TVM_EXT_CL(Handle, CreateContext, const intptr_t*, uint32_t, const Handle*, void*, void*, Status*);
  TVM_EXT_CL(Handle, CreateCommandQueue, Handle, Handle, uint64_t, Status*);
  TVM_EXT_CL(Status, Finish, Handle);
  TVM_EXT_CL(Handle, CreateBuffer, Handle, uint64_t, size_t, void*, Status*);
  TVM_EXT_CL(Handle, CreateImage, Handle, uint64_t, const ImageFormat*, const ImageShape*, void*,
             Status*);
  TVM_EXT_CL(Status, ReleaseMemObject, Handle);
  TVM_EXT_CL(Status, EnqueueReadBuffer, Handle, Handle, uint32_t, size_t, size_t, void*,
             TVM_EXT_CL_WAITS);
  TVM_EXT_CL(Status, EnqueueWriteBuffer, Handle, Handle, uint32_t, size_t, size_t, const void*,
             TVM_EXT_CL_WAITS);
  TVM_EXT_CL(Status, EnqueueCopyBuffer, Handle, Handle, Handle, size_t, size_t, size_t,
             TVM_EXT_CL_WAITS);
  TVM_EXT_CL(Handle, CreateProgramWithSource, Handle, uint32_t, const char**, const size_t*,
             Status*);
  TVM_EXT_CL(Handle, CreateProgramWithBinary, Handle, uint32_t, const Handle*, const size_t*,
             const char**, Status*, Status*);
  TVM_EXT_CL(Status, BuildProgram, Handle, uint32_t, const Handle*, const char*, void*, void*);
  TVM_EXT_CL(Status, GetProgramInfo, Handle, uint32_t, TVM_EXT_CL_ANSWER);
  TVM_EXT_CL(Status, GetProgramBuildInfo, Handle, Handle, uint32_t, TVM_EXT_CL_ANSWER);
  TVM_EXT_CL(Status, ReleaseProgram, Handle);
  TVM_EXT_CL(Handle, CreateKernel, Handle, const char*, Status*);
  TVM_EXT_CL(Status, GetKernelWorkGroupInfo, Handle, Handle, uint32_t, TVM_EXT_CL_ANSWER);
  TVM_EXT_CL(Status, SetKernelArg, Handle, uint32_t, size_t, const void*);
  TVM_EXT_CL(Status, EnqueueNDRangeKernel, Handle, Handle, uint32_t, const size_t*, const size_t*,
             const size_t*, TVM_EXT_CL_WAITS);
  TVM_EXT_CL(Status, ReleaseKernel, Handle);
  TVM_EXT_CL(Status, WaitForEvents, uint32_t, const Handle*);
  TVM_EXT_CL(Status, GetEventProfilingInfo, Handle, uint32_t, TVM_EXT_CL_ANSWER);
  TVM_EXT_CL(Status, ReleaseEvent, Handle);
#undef TVM_EXT_CL
};

inline const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

constexpr const char* kUseLessMemory =
    "Use a smaller batch or input, release other models, or run layers on the host.";

inline void Check(Status status, const char* action) {
  if (status == kSuccess) return;
  std::string detail = std::string(action) + " (error " + std::to_string(status) + ").";
  if (status == kAllocationFailure || status == kOutOfHostMemory) {
    Fail("The OpenCL device ran out of memory while " + detail, kUseLessMemory);
  }
  Fail("The OpenCL driver failed while " + detail,
       status == kOutOfResources
           ? "A kernel needs too many registers or left its buffers. Check it with Oclgrind."
           : "Check the driver with clinfo, or choose another device.");
}

// The answer to one of the clGet...Info functions, given its leading arguments.
template <typename Value, typename Query, typename... Leading>
Value Number(Query query, Leading... leading) {
  Value value{};
  Check(query(leading..., sizeof value, &value, nullptr), "answering a query");
  return value;
}

template <typename Query, typename... Leading>
std::string Text(Query query, Leading... leading) {
  size_t size = 0;
  Check(query(leading..., 0, nullptr, &size), "answering a query");
  std::string text(size, '\0');
  if (size) Check(query(leading..., size, text.data(), nullptr), "answering a query");
  text.erase(text.find_last_not_of(std::string(" \n\0", 3)) + 1);
  return text;
}

}  // namespace tvm_ext::cl
