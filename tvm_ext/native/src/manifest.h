// Reads what a saved model says of itself, without running any of its code.
#pragma once

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <tvm/ffi/extra/json.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace tvm_ext {

namespace json = tvm::ffi::json;

constexpr int kManifestFormat = 2;  // The newest.
constexpr char kDamaged[] = "it is damaged; copy it or compile it again";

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

inline uint32_t Crc32(std::string_view bytes, uint32_t crc) {
  // Eight tables take eight bytes a step.
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> made{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t value = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
        table[byte] = value;
      }
    }
    return made;
  }();
  crc = ~crc;
  for (uint64_t word; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    word ^= std::exchange(crc, 0);
    for (int at = 0; at < 8; ++at) crc ^= tables[7 - at][word >> 8 * at & 255];
  }
  for (unsigned char byte : bytes) crc = crc >> 8 ^ tables[0][(crc ^ byte) & 255];
  return ~crc;
}

// As docs/formats.md defines it. The checksum's own eight digits are at `digits`.
inline uint32_t Checksum(std::string_view file, size_t digits) {
  uint32_t crc = 0;
  auto add = [&](size_t start, size_t stop) {
    stop = std::min(stop, file.size());
    for (auto [from, to] : {std::pair(start, std::min(stop, digits)),
                            std::pair(std::max(start, digits + 8), stop)}) {
      if (from < to) crc = Crc32(file.substr(from, to - from), crc);
    }
  };
  Elf64_Ehdr header;
  std::memcpy(&header, file.data(), sizeof header);
  size_t end = header.e_phoff + size_t{header.e_phnum} * header.e_phentsize;
  if (header.e_phentsize != sizeof(Elf64_Phdr) || header.e_phoff > end || end > file.size()) {
    throw std::runtime_error(kDamaged);
  }
  add(0, 32);
  add(header.e_phoff, end);
  for (size_t at = header.e_phoff; at < end; at += sizeof(Elf64_Phdr)) {
    Elf64_Phdr segment;
    std::memcpy(&segment, file.data() + at, sizeof segment);
    if (segment.p_type != PT_LOAD) continue;
    add(std::max<size_t>(segment.p_offset, end), segment.p_offset + segment.p_filesz);
  }
  return crc;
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
    auto manifest = json::Parse(text, &problem).try_cast<json::Object>();
    if (!manifest) continue;
    if (manifest->at("format").cast<int>() > kManifestFormat) {
      throw std::runtime_error("another release of tvm_ext saved it; export it again");
    }
    if (manifest->count("checksum")) {  // The first release wrote none.
      char found[9];
      std::snprintf(found, sizeof found, "%08x", Checksum(file, at + size - 10));
      if (manifest->at("checksum").cast<std::string>() != found) throw std::runtime_error(kDamaged);
    }
    return *manifest;
  }
  throw std::runtime_error("it is damaged, or was not saved by tvm_ext; use tvm-ext compile");
}

// A copy of a file in memory, which nothing that happens to the file afterwards can reach.
class PrivateCopy {
 public:
  explicit PrivateCopy(const std::string& path) {
    Descriptor source{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status {};
    if (source.number < 0 || copy_.number < 0 || fstat(source.number, &status)) Fail();
    if (!S_ISREG(status.st_mode) || !status.st_size) {
      throw std::runtime_error("it is empty or not a regular file");
    }
    for (ssize_t sent; (sent = sendfile(copy_.number, source.number, nullptr, 1 << 30));) {
      if (sent < 0 && errno != EINTR) Fail();
      size_ += std::max<ssize_t>(sent, 0);
    }
  }

  json::Object Manifest() const {
    void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, copy_.number, 0);
    if (data == MAP_FAILED) Fail();
    std::shared_ptr<void> mapping(data, [this](void* start) { munmap(start, size_); });
    std::string_view file(static_cast<const char*>(data), size_);
    CheckWholeLibrary(file);
    return FindManifest(file);
  }

  // The loader hands back whatever it already has under a name, and descriptors are reused. So the
  // inode's bits are spelt into the path, as steps that lead nowhere.
  std::string Path() const {
    struct stat status {};
    fstat(copy_.number, &status);
    std::string path = "/proc/self/fd/";
    for (ino_t bits = status.st_ino; bits; bits >>= 1) path += bits & 1 ? "./" : ".//";
    return path + std::to_string(copy_.number);
  }

 private:
  struct Descriptor {
    int number;
    ~Descriptor() { close(number); }
  };
  [[noreturn]] static void Fail() { throw std::runtime_error(strerror(errno)); }

  Descriptor copy_{memfd_create("tvm_ext", MFD_CLOEXEC)};
  size_t size_ = 0;
};

}  // namespace tvm_ext
