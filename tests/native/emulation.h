// Lets a processor with only AVX2 run any instruction set's kernels, with the rest spelled out.
// EMULATE_AVX512, EMULATE_VNNI and EMULATE_AMX say which.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

template <class Vector> Vector dpbusd(Vector sums, Vector a, Vector b) {
  uint32_t totals[sizeof sums / 4];
  uint8_t left[sizeof a];
  int8_t right[sizeof b];
  std::memcpy(totals, &sums, sizeof sums);
  std::memcpy(left, &a, sizeof a);
  std::memcpy(right, &b, sizeof b);
  for (size_t i = 0; i < sizeof a; ++i) totals[i / 4] += left[i] * right[i];
  std::memcpy(&sums, totals, sizeof sums);
  return sums;
}

template <class Half, class Whole> Half half(const Whole& whole, long which) {
  Half part;
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + which * sizeof part, sizeof part);
  return part;
}

template <class Whole, class Half> Whole joined(Half low, Half high) {
  const Half both[] = {low, high};
  Whole whole;
  std::memcpy(&whole, both, sizeof whole);
  return whole;
}

// AMX's eight registers. Like the processor, it ends the program if one is used with no shape.
struct Tiles {
  uint8_t shapes[64];
  uint8_t bytes[8][16][64];

  void configure(const void* given) {
    *this = {};
    std::memcpy(shapes, given, sizeof shapes);
  }
  void check(int tile) const {
    if (shapes[0] != 1 || shapes[16 + 2 * tile] != 64 || shapes[48 + tile] != 16) std::abort();
  }
  void zero(int tile) {
    check(tile);
    std::memset(bytes[tile], 0, sizeof bytes[tile]);
  }
  void load(int tile, const void* from, long stride) {
    check(tile);
    for (long row = 0; row < 16; ++row)
      std::memcpy(bytes[tile][row], static_cast<const char*>(from) + row * stride, 64);
  }
  void store(int tile, void* to, long stride) const {
    check(tile);
    for (long row = 0; row < 16; ++row)
      std::memcpy(static_cast<char*>(to) + row * stride, bytes[tile][row], 64);
  }
  void multiply(int c, int with_sign, int without) {
    check(c);
    int32_t sums[16][16];
    std::memcpy(sums, bytes[c], sizeof sums);
    for (long m = 0; m < 16; ++m)
      for (long n = 0; n < 16; ++n)
        for (long k = 0; k < 64; ++k)
          sums[m][n] +=
              static_cast<int8_t>(bytes[with_sign][m][k]) * bytes[without][k / 4][4 * n + k % 4];
    std::memcpy(bytes[c], sums, sizeof sums);
  }
};
inline thread_local Tiles tiles;

}  // namespace emulated

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): they are the compiler's
#ifdef EMULATE_AVX512
#define __AVX512F__ 1
#define KEEP_IN_REGISTER(vector)
#define BY_HALVES(name, Half, a, b)                                                           \
  emulated::joined<decltype(a)>(name(emulated::half<Half>(a, 0), emulated::half<Half>(b, 0)), \
                                name(emulated::half<Half>(a, 1), emulated::half<Half>(b, 1)))
namespace emulated {
inline __m512 set1_ps(float x) { return joined<__m512>(_mm256_set1_ps(x), _mm256_set1_ps(x)); }
inline __m512i set1_epi32(int x) {
  return joined<__m512i>(_mm256_set1_epi32(x), _mm256_set1_epi32(x));
}
inline __m512 sqrt_ps(__m512 x) {
  return joined<__m512>(_mm256_sqrt_ps(half<__m256>(x, 0)), _mm256_sqrt_ps(half<__m256>(x, 1)));
}
inline __m512 unpacklo_ps(__m512 a, __m512 b) {
  return BY_HALVES(_mm256_unpacklo_ps, __m256, a, b);
}
inline __m512 unpackhi_ps(__m512 a, __m512 b) {
  return BY_HALVES(_mm256_unpackhi_ps, __m256, a, b);
}
inline __m512i add_epi16(__m512i a, __m512i b) {
  return BY_HALVES(_mm256_add_epi16, __m256i, a, b);
}
inline __m512i madd_epi16(__m512i a, __m512i b) {
  return BY_HALVES(_mm256_madd_epi16, __m256i, a, b);
}
inline __m512i maddubs_epi16(__m512i a, __m512i b) {
  return BY_HALVES(_mm256_maddubs_epi16, __m256i, a, b);
}
inline __m512i shuffle_epi8(__m512i a, __m512i b) {
  return BY_HALVES(_mm256_shuffle_epi8, __m256i, a, b);
}
inline __m512i cvtps_epi32(__m512 x) {
  return joined<__m512i>(_mm256_cvtps_epi32(half<__m256>(x, 0)),
                         _mm256_cvtps_epi32(half<__m256>(x, 1)));
}
inline __m512 cvtph_ps(__m256i x) {
  return joined<__m512>(_mm256_cvtph_ps(half<__m128i>(x, 0)), _mm256_cvtph_ps(half<__m128i>(x, 1)));
}
inline __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  const auto part = [&](long i) {
    return _mm256_fmadd_ps(half<__m256>(a, i), half<__m256>(b, i), half<__m256>(c, i));
  };
  return joined<__m512>(part(0), part(1));
}
}  // namespace emulated
#define _mm512_set1_ps emulated::set1_ps
#define _mm512_set1_epi32 emulated::set1_epi32
#define _mm512_sqrt_ps emulated::sqrt_ps
#define _mm512_unpacklo_ps emulated::unpacklo_ps
#define _mm512_unpackhi_ps emulated::unpackhi_ps
#define _mm512_add_epi16 emulated::add_epi16
#define _mm512_madd_epi16 emulated::madd_epi16
#define _mm512_maddubs_epi16 emulated::maddubs_epi16
#define _mm512_shuffle_epi8 emulated::shuffle_epi8
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_fmadd_ps emulated::fmadd_ps
#endif

#ifdef EMULATE_VNNI
#define __AVXVNNI__ 1
#undef _mm256_dpbusd_epi32
#define _mm256_dpbusd_epi32 emulated::dpbusd
#define _mm512_dpbusd_epi32 emulated::dpbusd
#endif

#ifdef EMULATE_AMX
#define __AMX_INT8__ 1
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_zero
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig emulated::tiles.configure
#define _tile_loadd emulated::tiles.load
#define _tile_stream_loadd emulated::tiles.load
#define _tile_zero emulated::tiles.zero
#define _tile_stored emulated::tiles.store
#define _tile_dpbsud emulated::tiles.multiply
#define _tile_release() (emulated::tiles = {})
#endif
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
