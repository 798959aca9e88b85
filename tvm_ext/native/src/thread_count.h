// How many threads a model uses. Asking TVM would start a pool of its own, on half the CPUs.
#pragma once

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>
#include <string>

namespace {

// What a variable asks for, or else one for each physical core within the affinity and the quota.
inline int ThreadCount() {
  for (const char* variable : {"TVM_NUM_THREADS", "OMP_NUM_THREADS"}) {
    const char* setting = std::getenv(variable);
    int asked = setting ? std::atoi(setting) : 0;
    if (asked > 0) return std::min(asked, CPU_SETSIZE);
  }
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
  std::set<std::string> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string folder = "/sys/devices/system/cpu/cpu" + std::to_string(cpu), siblings;
    std::ifstream(folder + "/topology/thread_siblings_list") >> siblings;
    cores.insert(siblings.empty() ? folder : siblings);
  }
  size_t quota, period;
  bool limited = bool(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period);
  return limited ? std::min(cores.size(), (quota + period - 1) / period) : cores.size();
}

}  // namespace
