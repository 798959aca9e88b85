// Reads what a saved model says of itself, without running any of its code.
#pragma once

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <tvm/ffi/extra/json.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tvm_ext {

namespace json = tvm::ffi::json;

// The loader would map the missing part of a truncated library, and die of SIGBUS on touching it.
inline void CheckWholeLibrary(std::string_view file) {
  Elf64_Ehdr header;
  if (file.size() < sizeof header || file.substr(0, SELFMAG) != ELFMAG) {
    throw std::runtime_error("it is not a compiled model");
  }
  std::memcpy(&header, file.data(), sizeof header);
  if (header.e_ident[EI_CLASS] != ELFCLASS64) throw std::runtime_error("it is 32-bit code");
  // Linkers put the section table last.
  if (header.e_shoff > file.size() ||
      file.size() - header.e_shoff < size_t{header.e_shnum} * header.e_shentsize) {
    throw std::runtime_error("it is truncated; copy it again");
  }
}

// The manifest is a string constant of the VM executable, stored after its 64-bit length.
inline json::Object FindManifest(std::string_view file) {
  constexpr std::string_view kMarker = "TVM_EXT_MANIFEST";
  for (size_t at = sizeof(uint64_t); (at = file.find(kMarker, at)) != file.npos; ++at) {
    uint64_t size;
    std::memcpy(&size, file.data() + at - sizeof size, sizeof size);
    if (size <= kMarker.size() || size > file.size() - at) continue;
    tvm::ffi::String problem;
    std::string text(file.substr(at + kMarker.size(), size - kMarker.size()));
    if (auto manifest = json::Parse(text, &problem).try_cast<json::Object>()) return *manifest;
  }
  throw std::runtime_error("it was not saved by tvm_ext; make it with tvm-ext compile");
}

inline json::Object ReadManifest(const std::string& path) {
  int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) throw std::runtime_error(strerror(errno));
  struct stat status {};
  fstat(fd, &status);
  size_t size = status.st_size;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fd, 0);
  close(fd);
  if (data == MAP_FAILED) throw std::runtime_error("it is empty or not a regular file");
  std::shared_ptr<void> mapping(data, [size](void* start) { munmap(start, size); });
  std::string_view file(static_cast<const char*>(data), size);
  CheckWholeLibrary(file);
  return FindManifest(file);
}

}  // namespace tvm_ext
