// The vectors of the instruction set that is being compiled for.
#pragma once

#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>

// The linker keeps one copy of an inline function, which could be another instruction set's. So
// each set has its own namespace, and the kernels call no template of the standard library.
namespace ct2stream::KERNELS {

#ifdef __AVX512F__
constexpr long kLanes = 16;
#define WIDE(name) _mm512_##name
using Bits = __m512i;
#else
constexpr long kLanes = 8;
#define WIDE(name) _mm256_##name
using Bits = __m256i;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

#define UNROLL _Pragma("GCC unroll 32")

constexpr float kLog2E = 1.44269504F;
constexpr float kRounder = 3 << 22;  // x + kRounder has round(x) in its low bits

template <class T> T smaller(T a, T b) { return a < b ? a : b; }
template <class T> T larger(T a, T b) { return a > b ? a : b; }

template <class Vector> Vector load(const void* from) {
  Vector vector;
  // NOLINTNEXTLINE(clang-analyzer-unix.cstring.UninitializedRead): it gives up on loops that fill
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class Vector> void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

inline Floats all(float value) { return WIDE(set1_ps)(value); }
// The four bytes at an address, in every lane.
inline Floats repeated(const float* from) { return all(*from); }
inline Bits repeated(const void* from) { return WIDE(set1_epi32)(load<int32_t>(from)); }
inline Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

inline Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

// Each lane changes places with the one whose number differs by kApart, a power of two.
template <int kApart, class Vector> Vector exchanged(Vector x) {
#ifdef __clang__
  Vector other;
  for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ kApart];
  return other;
#else
  return __builtin_shuffle(x, lane_numbers() ^ kApart);
#endif
}

// Combines the lanes that are a multiple of kApart apart, and gives each of them the result.
template <int kApart, class Vector, class Combine> Vector fold(Vector x, const Combine& combine) {
  if constexpr (kApart < kLanes) return fold<2 * kApart>(combine(x, exchanged<kApart>(x)), combine);
  return x;
}

inline float peak_of(Floats x) { return fold<1>(x, larger<Floats>)[0]; }
template <class Vector> auto total_of(Vector x) {
  return fold<1>(x, [](Vector a, Vector b) { return a + b; })[0];
}

// 2 to the power of x <= 0, by its series. Tiny results become zero, as denormals are slow.
inline Floats power_of_two(Floats x) {
  constexpr float kLeast = -80;
  const Floats rounded = larger(x, all(kLeast)) + kRounder;
  const Floats y = (x - (rounded - kRounder)) * (1 / kLog2E);
  const Floats series =
      1 +
      y * (1 + y * (1.F / 2 + y * (1.F / 6 + y * (1.F / 24 + y * (1.F / 120 + y * (1.F / 720))))));
  return x < kLeast ? Floats{} : (Floats)((Ints)series + ((Ints)rounded << 23));
}

}  // namespace ct2stream::KERNELS
