// Builds OpenCL source for a device, through a cache of the driver's binaries on disk.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "devices.h"

namespace tvm_ext::cl {

namespace fs = std::filesystem;

// FNV-1a. It names a file and finds damage; the file holds its whole key, so collisions are safe.
inline std::string Digest(const std::string& text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (unsigned char byte : text) hash = (hash ^ byte) * 0x100000001B3;
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016llx", static_cast<unsigned long long>(hash));
  return digits;
}

// Empty if binaries are not to be kept.
inline fs::path CacheFolder(const Device& device) {
  std::string named = Variable("TVM_EXT_OPENCL_CACHE");
  if (!named.empty()) return named == "none" ? "" : named;
  // PoCL has a cache of its own, and compiles every kernel once more to make a binary.
  if (device.platform == "Portable Computing Language") return "";
  if (fs::path root = Variable("TVM_EXT_CACHE"); !root.empty()) return root / "opencl";
  if (fs::path root = Variable("XDG_CACHE_HOME"); !root.empty()) return root / "tvm_ext/opencl";
  fs::path home = Variable("HOME");
  return home.empty() ? home : home / ".cache/tvm_ext/opencl";
}

// A file is its key, the binary's digest, and the binary. Any other content is a miss.
inline Handle ReadCached(Device& device, const fs::path& file, const std::string& key) {
  std::ostringstream stream;
  stream << std::ifstream(file, std::ios::binary).rdbuf();
  std::string stored = stream.str();
  size_t digits = Digest("").size();
  if (stored.size() <= key.size() + digits || stored.compare(0, key.size(), key)) return nullptr;
  std::string binary = stored.substr(key.size() + digits);
  if (stored.compare(key.size(), digits, Digest(binary))) return nullptr;
  const char* bytes = binary.data();
  size_t size = binary.size();
  Status status;
  Handle program = driver().CreateProgramWithBinary(device.context(), 1, &device.id, &size, &bytes,
                                                    nullptr, &status);
  if (status != kSuccess) return nullptr;
  if (driver().BuildProgram(program, 1, &device.id, "", nullptr, nullptr) == kSuccess) {
    return program;
  }
  driver().ReleaseProgram(program);
  return nullptr;
}

// A cache that cannot be written only costs time.
inline void WriteCached(Handle program, const fs::path& file, const std::string& key) {
  size_t size = 0;
  driver().GetProgramInfo(program, kProgramBinarySizes, sizeof size, &size, nullptr);
  std::string binary(size, '\0');
  char* bytes = binary.data();
  if (!size || driver().GetProgramInfo(program, kProgramBinaries, sizeof bytes, &bytes, nullptr)) {
    return;
  }
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  std::string staged = file.string() + ".XXXXXX";
  int descriptor = mkstemp(staged.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream stream(staged, std::ios::binary);
  stream << key << Digest(binary) << binary;
  stream.close();
  if (stream) fs::rename(staged, file, ignored);
  fs::remove(staged, ignored);
}

inline void CheckExtensions(const Device& device, const std::string& source) {
  if (source.find("cl_khr_fp16") != source.npos && !device.Has("cl_khr_fp16")) {
    Fail("The model computes in float16, which " + device.name + " lacks.",
         "Compile it for this device, or choose one with cl_khr_fp16.");
  }
  if (source.find("cl_khr_fp64") != source.npos && !device.Has("_fp64")) {
    Fail("The model computes in float64, which " + device.name + " lacks.",
         "Compile it for this device, which leaves float64 to the host.");
  }
}

inline Handle BuildProgram(Device& device, const std::string& source) {
  CheckExtensions(device, source);
  std::string key = "tvm_ext program 1\n" + device.platform + "\n" + device.name + "\n" +
                    device.AskText(kDriverVersion) + "\n" + source + '\0';
  fs::path folder = CacheFolder(device), file = folder / (Digest(key) + ".bin");
  if (Handle cached = folder.empty() ? nullptr : ReadCached(device, file, key)) {
    ++counters.programs_reused;
    return cached;
  }
  const char* text = source.c_str();
  Status status;
  Handle program = driver().CreateProgramWithSource(device.context(), 1, &text, nullptr, &status);
  Check(status, "reading a program");
  if (driver().BuildProgram(program, 1, &device.id, "-w", nullptr, nullptr) != kSuccess) {
    std::string log = Text(driver().GetProgramBuildInfo, program, device.id, kProgramBuildLog);
    driver().ReleaseProgram(program);
    Fail("The driver of " + device.name + " could not build the kernels:\n" + log.substr(0, 4000),
         "Read their source with --dump-code cl, or run the layer on the host.");
  }
  ++counters.programs_built;
  if (!folder.empty()) WriteCached(program, file, key);
  return program;
}

}  // namespace tvm_ext::cl
