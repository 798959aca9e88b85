/* Runs a 32-bit ARM library with no C library, on a Cortex-M board or under qemu-arm.
 *
 * Through semihosting it reads the files "in0", "in1", ... and writes "out0", "out1", ...
 * "stack" gets the bytes of stack that the run touched. The exit status tells of a failure.
 */
#include "net.h"

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x20, READING = 1, WRITING = 5, PAINT = 0xa5 };

static uintptr_t host(uintptr_t request, uintptr_t a, uintptr_t b, uintptr_t c) {
  uintptr_t block[] = {a, b, c};
  register uintptr_t r0 __asm__("r0") = request;
  register uintptr_t* r1 __asm__("r1") = block;
#if __ARM_ARCH_PROFILE == 'M'
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
#else
  __asm__ volatile("svc 0x123456" : "+r"(r0) : "r"(r1) : "memory");
#endif
  return r0;
}

static void leave(int status) { host(EXIT, 0x20026, status, 0); }

static void transfer(int request, const char* name, int length, const void* data, size_t bytes) {
  uintptr_t file = host(OPEN, (uintptr_t)name, request == READ ? READING : WRITING, length);
  if (host(request, file, (uintptr_t)data, bytes)) leave(100);
}

void* memcpy(void* to, const void* from, size_t bytes) {
  for (size_t at = 0; at < bytes; ++at) ((char*)to)[at] = ((const char*)from)[at];
  return to;
}

void* memmove(void* to, const void* from, size_t bytes) {
  if (to < from) return memcpy(to, from, bytes);
  while (bytes--) ((char*)to)[bytes] = ((const char*)from)[bytes];
  return to;
}

void* memset(void* to, int value, size_t bytes) {
  while (bytes--) ((char*)to)[bytes] = value;
  return to;
}

/* Adding 2^23 leaves no bits for a fraction. */
float nearbyintf(float x) {
  float big = __builtin_copysignf(0x1p23f, x);
  return __builtin_fabsf(x) < 0x1p23f ? x + big - big : x;
}
float rintf(float x) { return nearbyintf(x); }
float floorf(float x) { return nearbyintf(x) - (nearbyintf(x) > x); }

static _Alignas(NET_WORKSPACE_ALIGNMENT) char workspace[NET_WORKSPACE_BYTES];
static _Alignas(8) char tensors[TENSOR_BYTES];
/* Beyond the library's needs there is room for this file's own frames. */
__attribute__((section(".bss.stack"))) _Alignas(8) char stack[NET_STACK_BYTES + 256];

void start(void) {
  const void* inputs[NET_NUM_INPUTS];
  void* outputs[NET_NUM_OUTPUTS];
  char *next = tensors, in[] = "in0", out[] = "out0";
  net_tensor tensor;
  for (int at = 0; !net_input(at, &tensor); ++at, ++in[2], next += (tensor.bytes + 7) & ~7) {
    transfer(READ, in, 3, inputs[at] = next, tensor.bytes);
  }
  for (int at = 0; !net_output(at, &tensor); ++at, next += (tensor.bytes + 7) & ~7) {
    outputs[at] = next;
  }

  char *top, *deepest = stack;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (volatile char* at = stack; at < top; ++at) *at = PAINT;
  int status = net_run(inputs, outputs, workspace);
  while (*deepest == (char)PAINT) ++deepest;
  uint32_t used = top - deepest;

  for (int at = 0; !net_output(at, &tensor); ++at, ++out[3]) {
    transfer(WRITE, out, 4, outputs[at], tensor.bytes);
  }
  transfer(WRITE, "stack", 5, &used, sizeof used);
  leave(status);
}

#if __ARM_ARCH_PROFILE == 'M'
static void fault(void) { leave(101); }

void _start(void) {
  *(volatile uint32_t*)0xe000ed88 |= 0xf << 20; /* Switches the FPU on. */
  __asm__ volatile("dsb; isb");
  ((void (*volatile)(void))start)();
}

__attribute__((section(".vectors"), used)) static const void* const vectors[] = {
    stack + sizeof stack, _start, fault, fault};
#else
void _start(void) { __asm__ volatile("mov sp, %0; bl start" : : "r"(stack + sizeof stack)); }
#endif
