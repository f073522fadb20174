// Vectors as wide as the CPU's. native.py puts this file ahead of the kernels that use it.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__) || defined(WIDEST)  // tests ask for this width on any CPU
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));
using Bf16 = uint16_t;
template <class T> constexpr int PER_WORD = 4 / sizeof(T);

inline int steps(int n, int step) { return (n + step - 1) / step; }

// Gives 0 under 2^-60, so that no product meets a denormal, and keeps a NaN.
inline Floats exponential(Floats x) {
  x *= 1.4426950408889634f;
  Floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f), y = Floats{} + 1.5353362e-4f;
  for (float c : {1.3398874e-3f, 9.6184374e-3f, 5.5503325e-2f, 0.24022648f, 0.69314720f, 1.f})
    y = y * f + c;
  return x < -60.f ? Floats{} : y * (Floats)(((Words)shifted + 127) << 23);
}

template <class T> auto narrowed(Floats x) {
  if constexpr (PER_WORD<T> == 1) return x;
  else return __builtin_convertvector(((Words)x + 0x7FFF + ((Words)x >> 16 & 1)) >> 16, Halves);
}

inline Floats widened(Floats x) { return x; }
inline Floats widened(Halves x) { return (Floats)(__builtin_convertvector(x, Words) << 16); }
