/* What ARM's run-time ABI lets a compiler call, for a shared library that has no libgcc.
 * Each takes and returns floats in the core's registers, whatever the convention elsewhere.
 */
#include <stddef.h>
#include <stdint.h>

#define HELPER __attribute__((visibility("hidden"), pcs("aapcs")))

/* A quotient and a remainder, which come back in r0 to r3. */
typedef uint64_t Division __attribute__((vector_size(16)));

HELPER Division __aeabi_uldivmod(uint64_t rest, uint64_t divisor) {
  uint64_t quotient = 0;
  int places = rest >= divisor && divisor ? __builtin_clzll(divisor) - __builtin_clzll(rest) : -1;
  for (; places >= 0; --places) {
    quotient <<= 1;
    if (rest >= divisor << places) rest -= divisor << places, ++quotient;
  }
  return (Division){quotient, rest};
}

static uint64_t negated_if(int negate, uint64_t x) { return negate ? -x : x; }

HELPER Division __aeabi_ldivmod(int64_t x, int64_t y) {
  Division plain = __aeabi_uldivmod(negated_if(x < 0, x), negated_if(y < 0, y));
  return (Division){negated_if((x < 0) != (y < 0), plain[0]), negated_if(x < 0, plain[1])};
}

/* Both results, in r0 and r1. */
static uint64_t narrowed(Division wide) { return wide[1] << 32 | (uint32_t)wide[0]; }

HELPER uint64_t __aeabi_idivmod(int32_t x, int32_t y) { return narrowed(__aeabi_ldivmod(x, y)); }
HELPER uint64_t __aeabi_uidivmod(uint32_t x, uint32_t y) { return narrowed(__aeabi_uldivmod(x, y)); }
HELPER int32_t __aeabi_idiv(int32_t x, int32_t y) { return __aeabi_idivmod(x, y); }
HELPER uint32_t __aeabi_uidiv(uint32_t x, uint32_t y) { return __aeabi_uidivmod(x, y); }

HELPER double __aeabi_ul2d(uint64_t x) { return (uint32_t)(x >> 32) * 0x1p32 + (uint32_t)x; }
HELPER double __aeabi_l2d(int64_t x) { return (int32_t)(x >> 32) * 0x1p32 + (uint32_t)x; }

/* The bits that a double would round away become one, so that the value is rounded only once. */
HELPER float __aeabi_ul2f(uint64_t x) {
  return __aeabi_ul2d(x >> 53 && x & 0x7ff ? (x & ~0x7ffull) | 0x800 : x);
}
HELPER float __aeabi_l2f(int64_t x) { return x < 0 ? -__aeabi_ul2f(-(uint64_t)x) : __aeabi_ul2f(x); }

HELPER uint64_t __aeabi_d2ulz(double x) {
  uint32_t high = x * 0x1p-32;
  return (uint64_t)high << 32 | (uint32_t)(x - high * 0x1p32);
}
HELPER int64_t __aeabi_d2lz(double x) { return negated_if(x < 0, __aeabi_d2ulz(x < 0 ? -x : x)); }
HELPER uint64_t __aeabi_f2ulz(float x) { return __aeabi_d2ulz(x); }
HELPER int64_t __aeabi_f2lz(float x) { return __aeabi_d2lz(x); }

void* memcpy(void* to, const void* from, size_t bytes);
void* memmove(void* to, const void* from, size_t bytes);
void* memset(void* to, int value, size_t bytes);

/* The suffix tells how well the addresses are aligned. */
#define MEMORY_HELPERS(suffix)                                                 \
  HELPER void __aeabi_memcpy##suffix(void* to, const void* from, size_t n) {   \
    memcpy(to, from, n);                                                       \
  }                                                                            \
  HELPER void __aeabi_memmove##suffix(void* to, const void* from, size_t n) {  \
    memmove(to, from, n);                                                      \
  }                                                                            \
  HELPER void __aeabi_memset##suffix(void* to, size_t n, int value) {          \
    memset(to, value, n);                                                      \
  }                                                                            \
  HELPER void __aeabi_memclr##suffix(void* to, size_t n) { memset(to, 0, n); }

MEMORY_HELPERS()
MEMORY_HELPERS(4)
MEMORY_HELPERS(8)
