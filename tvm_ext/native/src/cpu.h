// What the CPU that runs this code offers: instruction sets and cores.
#pragma once

#include <sched.h>
#include <sys/auxv.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "thread_count.h"

namespace tvm_ext {

#if defined(__aarch64__)
constexpr char kArch[] = "aarch64";

// Features, by their names in /proc/cpuinfo. The auxiliary vector is right under an emulator too.
inline std::set<std::string> CpuFeatures() {
  std::set<std::string> features;
  auto add = [&](unsigned long bits, const char* names_from_bit_zero) {
    std::istringstream names(names_from_bit_zero);
    for (std::string name; names >> name; bits >>= 1) {
      if (bits & 1) features.insert(name);
    }
  };
  add(getauxval(AT_HWCAP),
      "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma "
      "lrcpc dcpop sha3 sm3 sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca "
      "pacg");
  add(getauxval(AT_HWCAP2),
      "dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm "
      "svef64mm svebf16 i8mm bf16 dgh rng bti mte ecv afp rpres mte3 sme");
  return features;
}
#elif defined(__x86_64__)
constexpr char kArch[] = "x86_64";

// Features, by their names in /proc/cpuinfo. An emulator or Valgrind shows the real machine's file,
// so CPUID has the last word on the instruction sets that a compiler uses unasked.
inline std::set<std::string> CpuFeatures() {
  std::set<std::string> features;
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; features.empty() && std::getline(cpuinfo, line);) {
    if (line.rfind("flags", 0) != 0) continue;
    std::istringstream names(line.substr(line.find(':') + 1));
    for (std::string name; names >> name;) features.insert(name);
  }
  auto set = [&](const char* name, bool present) {
    present ? void(features.insert(name)) : void(features.erase(name));
  };
  __builtin_cpu_init();
  set("sse2", true);
  set("ssse3", __builtin_cpu_supports("ssse3"));
  set("sse4_1", __builtin_cpu_supports("sse4.1"));
  set("sse4_2", __builtin_cpu_supports("sse4.2"));
  set("popcnt", __builtin_cpu_supports("popcnt"));
  set("avx", __builtin_cpu_supports("avx"));
  set("avx2", __builtin_cpu_supports("avx2"));
  set("fma", __builtin_cpu_supports("fma"));
  set("bmi1", __builtin_cpu_supports("bmi"));
  set("bmi2", __builtin_cpu_supports("bmi2"));
  set("avx512f", __builtin_cpu_supports("avx512f"));
  set("avx512bw", __builtin_cpu_supports("avx512bw"));
  set("avx512cd", __builtin_cpu_supports("avx512cd"));
  set("avx512dq", __builtin_cpu_supports("avx512dq"));
  set("avx512vl", __builtin_cpu_supports("avx512vl"));
  set("avx512_vnni", __builtin_cpu_supports("avx512vnni"));
  return features;
}
#else
#error "TVM publishes its runtime for x86-64 and AArch64 only"
#endif

// Gives the calling thread's pool of TVM's `ThreadCount` threads. Left alone, TVM takes half the
// CPUs on x86 and only the big cores on ARM.
inline void UseAllCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  std::vector<tvm::ffi::String> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(std::to_string(cpu));
  }
  size_t threads = ThreadCount();
  // TVM starts no more threads than the list has entries.
  while (cpus.size() < threads) cpus.push_back(cpus.front());

  constexpr int kThreadsShareTheCpus = -3;
  tvm::ffi::Function::GetGlobalRequired("runtime.config_threadpool")(
      kThreadsShareTheCpus, threads, tvm::ffi::Array<tvm::ffi::String>(cpus));
  sched_setaffinity(0, sizeof allowed, &allowed);  // The caller's thread is not ours to pin.
}

}  // namespace tvm_ext
