// The real oneDNN, to which this is linked, except that a test can hold one primitive back.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>

extern "C" {

// The test sets it to 1. The next primitive sets it to 2, and waits until it is something else.
std::atomic<int> stand_in_gate{0};

int dnnl_primitive_execute(void* primitive, void* stream, int count, const void* arguments) {
  int armed = 1;
  if (stand_in_gate.compare_exchange_strong(armed, 2)) {
    while (stand_in_gate == 2) usleep(1000);
  }
  void* real = dlsym(RTLD_NEXT, "dnnl_primitive_execute");
  return reinterpret_cast<decltype(&dnnl_primitive_execute)>(real)(primitive, stream, count, arguments);
}

}  // extern "C"
