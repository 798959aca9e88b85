// The machine's OpenCL devices, each with one in-order queue and its buffers.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "driver.h"

namespace tvm_ext::cl {

inline std::string Size(uint64_t bytes) {
  if (bytes >= 10 << 20) return std::to_string(bytes >> 20) + " MiB";
  return std::to_string(bytes) + " bytes";
}

// What a tensor's data pointer points to. Library routes read it as a pointer to a cl_mem.
struct Buffer {
  Handle memory;
  size_t bytes;
  // Views of it, by the bytes of a texel.
  std::map<size_t, Handle> images = {};
};

// The first and the latest command while a timer runs.
struct Span {
  Handle first = nullptr, last = nullptr;
  bool lent = false;
  // Set if the latest was a download: the host's layers after it belong to the span too.
  std::optional<std::chrono::steady_clock::time_point> downloaded;
};

class Device {
 public:
  Device(Handle platform_id, Handle device_id)
      : id(device_id), platform(Text(driver().GetPlatformInfo, platform_id, kPlatformName)) {}

  template <typename Value>
  Value Ask(uint32_t what) const { return Number<Value>(driver().GetDeviceInfo, id, what); }
  std::string AskText(uint32_t what) const { return Text(driver().GetDeviceInfo, id, what); }
  bool Has(const char* extension) const {
    return AskText(kDeviceExtensions).find(extension) != std::string::npos;
  }

  const Handle id;
  const std::string platform, name = AskText(kDeviceName);
  const uint64_t type = Ask<uint64_t>(kDeviceType), memory = Ask<uint64_t>(kGlobalMemorySize),
                 max_buffer = Ask<uint64_t>(kMaxBufferSize),
                 local_memory = Ask<uint64_t>(kLocalMemorySize);
  const size_t max_group = Ask<size_t>(kMaxGroupSize);
  const size_t max_texels = Ask<uint32_t>(kImageSupport) ? Ask<size_t>(kMaxImageTexels) : 0;

  Handle context() { return Open(), context_; }
  Handle queue() { return Open(), queue_.load(); }
  void Finish() { Check(driver().Finish(queue()), "running kernels"); }

  // Calls `command(queue, event)`, which enqueues something.
  template <typename Command>
  Status Enqueue(Command command) {
    std::lock_guard lock(mutex_);
    if (!span_) return command(queue(), nullptr);
    Handle event = nullptr;
    Status status = command(queue(), &event);
    if (status != kSuccess) return status;
    if (span_->last) driver().ReleaseEvent(span_->last);
    (span_->first ? span_->last : span_->first) = event;
    span_->downloaded.reset();
    return status;
  }

  // The queue, for a library to enqueue on. A timer cannot see what it does there.
  Handle LendQueue() {
    std::lock_guard lock(mutex_);
    if (span_) span_->lent = true;
    return queue();
  }

  void NoteDownload() {
    std::lock_guard lock(mutex_);
    if (span_) span_->downloaded = std::chrono::steady_clock::now();
  }

  // Notes commands in `span`, on a queue of their own since profiling slows every launch.
  void StartTiming(Span* span) {
    std::lock_guard lock(mutex_);
    Finish();
    if (!timed_queue_) timed_queue_ = NewQueue(kProfiling);
    queue_ = timed_queue_;
    span_ = span;
  }

  void StopTiming(Span* span) {
    std::lock_guard lock(mutex_);
    if (span_ != span) return;
    driver().Finish(queue_);  // A failure shows when the events are read.
    queue_ = plain_queue_;
    span_ = nullptr;
  }

  Buffer* Allocate(size_t bytes) {
    std::lock_guard lock(mutex_);
    bytes = std::max<size_t>(bytes, 1);
    if (bytes > max_buffer) {
      Fail("A buffer of " + Size(bytes) + " is beyond the limit of " + name + ", " +
               Size(max_buffer) + ".", kUseLessMemory);
    }
    // Drivers allocate on first use, and some then abort, so the count is kept here.
    if (bytes > memory - used_) DropIdle();
    if (bytes > memory - used_) {
      Fail(name + " is out of memory: " + Size(used_) + " of " + Size(memory) + " are in use, and " +
               Size(bytes) + " more are needed.", kUseLessMemory);
    }
    Status status;
    Handle created = driver().CreateBuffer(context(), kReadWrite, bytes, nullptr, &status);
    Check(status, "allocating a buffer");
    used_ += bytes;
    return new Buffer{created, bytes};
  }

  // The buffer as texels of four floats or four halves. Null if the device cannot do that.
  Handle ImageOf(Buffer& buffer, size_t texel_bytes) {
    std::lock_guard lock(mutex_);
    auto [found, is_new] = buffer.images.try_emplace(texel_bytes);
    if (size_t width = buffer.bytes / texel_bytes; is_new && width && width <= max_texels) {
      ImageFormat format{kFourChannels, texel_bytes == 8 ? kHalfChannel : kFloatChannel};
      ImageShape shape{kImageOfBuffer, width, {}, 0, 0, buffer.memory};
      found->second = driver().CreateImage(context(), kReadOnly, &format, &shape, nullptr, nullptr);
    }
    return found->second;
  }

  void Free(Buffer* buffer) {
    std::lock_guard lock(mutex_);
    for (auto [texel_bytes, image] : buffer->images) {
      if (image) driver().ReleaseMemObject(image);
    }
    driver().ReleaseMemObject(buffer->memory);
    used_ -= buffer->bytes;
    delete buffer;
  }

  // Scratch memory. The queue is in order, so it may be lent again while kernels still wait for it.
  Buffer* Borrow(size_t bytes) {
    std::lock_guard lock(mutex_);
    auto fit = idle_.lower_bound(bytes);
    if (fit != idle_.end()) return idle_.extract(fit).mapped();
    if (!idle_.empty()) Free(idle_.extract(std::prev(idle_.end())).mapped());
    return Allocate(bytes);
  }

  void Return(Buffer* buffer) {
    std::lock_guard lock(mutex_);
    idle_.emplace(buffer->bytes, buffer);
  }

 private:
  void Open() {
    if (queue_) return;
    std::lock_guard lock(mutex_);
    if (queue_) return;
    Status status;
    context_ = driver().CreateContext(nullptr, 1, &id, nullptr, nullptr, &status);
    Check(status, "opening the device");
    queue_ = plain_queue_ = NewQueue(0);
  }

  Handle NewQueue(uint64_t properties) {
    Status status;
    Handle created = driver().CreateCommandQueue(context_, id, properties, &status);
    Check(status, "creating a queue");
    return created;
  }

  void DropIdle() {
    while (!idle_.empty()) Free(idle_.extract(idle_.begin()).mapped());
  }

  std::recursive_mutex mutex_;
  Handle context_ = nullptr, plain_queue_ = nullptr, timed_queue_ = nullptr;
  std::atomic<Handle> queue_ = nullptr;
  Span* span_ = nullptr;
  uint64_t used_ = 0;
  std::multimap<size_t, Buffer*> idle_;
};

// Never destroyed: a driver may be gone by the time that static objects are.
using Devices = std::vector<Device*>;

// The position of the device with this number, or of the first with this text in its name.
inline size_t Position(const Devices& devices, const std::string& wish) {
  auto lower = [](std::string text) {
    for (char& letter : text) letter = std::tolower(static_cast<unsigned char>(letter));
    return text;
  };
  bool is_number = !wish.empty() && wish.find_first_not_of("-0123456789") == wish.npos &&
                   wish.size() < 3;
  std::string known;
  for (size_t i = 0; i < devices.size(); ++i) {
    std::string label = devices[i]->name + " (" + devices[i]->platform + ")";
    if (is_number ? wish == std::to_string(i) : lower(label).find(lower(wish)) != label.npos) {
      return i;
    }
    known += (i ? "; " : "") + std::to_string(i) + ": " + label;
  }
  Fail("There is no OpenCL device '" + wish + "'.",
       "Give a number or a part of a name. Known: " + known + ".");
}

inline Devices Discover() {
  const char* remedy =
      "Install your GPU's OpenCL driver, or for the CPU run: apt install pocl-opencl-icd";
  uint32_t count = 0;
  if (driver().GetPlatformIDs(0, nullptr, &count) != kSuccess || !count) {
    Fail("The OpenCL loader found no platform.", remedy);
  }
  std::vector<Handle> platforms(count);
  Check(driver().GetPlatformIDs(count, platforms.data(), nullptr), "listing platforms");
  Devices found;
  for (Handle platform : platforms) {
    if (driver().GetDeviceIDs(platform, kAnyType, 0, nullptr, &count) != kSuccess) continue;
    std::vector<Handle> ids(count);
    if (driver().GetDeviceIDs(platform, kAnyType, count, ids.data(), nullptr) != kSuccess) continue;
    for (Handle id : ids) found.push_back(new Device(platform, id));
  }
  if (found.empty()) {
    Fail("No OpenCL platform has a device.",
         std::string("Check that you may use the GPU (the groups render and video). ") + remedy);
  }
  std::stable_partition(found.begin(), found.end(), [](Device* d) { return d->type & kGpuType; });
  if (std::string wish = Variable("TVM_EXT_OPENCL_DEVICE"); !wish.empty()) {
    auto chosen = found.begin() + Position(found, wish);
    std::rotate(found.begin(), chosen, chosen + 1);
  }
  return found;
}

inline std::atomic<bool> forked = false;

// The preferred device first: the user's choice, or else a GPU.
inline const Devices& devices() {
  static const Devices* found = [] {
    auto* list = new Devices(Discover());
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    return list;
  }();
  if (forked) {
    Fail("This process was forked after its parent had used OpenCL, so the driver would hang.",
         "Start it with multiprocessing's \"spawn\" method.");
  }
  return *found;
}

inline Device& DeviceAt(int index) {
  const Devices& all = devices();
  if (index < 0 || static_cast<size_t>(index) >= all.size()) {
    Fail("There is no OpenCL device " + std::to_string(index) + ".",
         "This machine has " + std::to_string(all.size()) + ", numbered from 0.");
  }
  return *all[index];
}

// The device that this thread's kernels go to.
inline thread_local int current_device = 0;

// What has happened in this process, for tests and for profiling.
struct Counters {
  std::atomic<int64_t> uploads{0}, downloads{0}, launches{0}, programs_built{0}, programs_reused{0};
  std::atomic<int64_t> images_read{0};
};
inline Counters counters;

}  // namespace tvm_ext::cl
