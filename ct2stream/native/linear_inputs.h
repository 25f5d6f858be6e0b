// Preparing a linear layer's input for its kernel: rows are grouped, and for int8 they are rounded.
//
// A few huge values would leave the others that share their scale with no precision. So those
// outliers are set aside, and multiplied as floats.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace ct2stream::KERNELS {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI 1
#endif
#if defined(__AMX_INT8__) || defined(__AMXINT8__)  // the second is older clang's name
#define HAS_AMX 1
#endif

// The size of a group of rows. Its sums for kGroupVectors vectors of outputs fill the registers.
constexpr int kGroupVectors = kLanes == 16 ? 4 : 2;
constexpr int kRowsInRegisters = 6;
template <class T> constexpr int kGroup = kRowsInRegisters;
#ifdef HAS_AMX
template <> inline constexpr int kGroup<int8_t> = 16;
#endif

// Outliers are set aside until the peak is within this many times the mean size of the rest.
constexpr float kSpike = 16;
// An outlier costs as much as 8 other inputs. So at most an eighth of a row is set aside, and never
// more than this many.
constexpr long kMostOutliers = 768;

// The next line of each row of a group.
template <class T> struct alignas(kLine) Block {
  static constexpr long kValues = kLine / sizeof(T);
  T values[kGroup<T>][kValues];
#ifndef HAS_VNNI
  // For each half of each run. `offsets` cancels the 128 in the weights, and `steps` is how many of
  // the row's steps a level is worth. `totals` is the sum of its levels.
  struct {
    int16_t offsets[2], steps[2], totals[2];
  } runs[kGroup<T>][kLine / kRun];
#endif
};

struct alignas(kLine) Rounding {
  float step;      // what 1 in a sum is worth
  int32_t offset;  // what the weights' offset of 128 adds to each sum
  int32_t outlier_count;
  int32_t places[kMostOutliers];
  float outliers[kMostOutliers];
};

// The scratch has each group's blocks, and then in int8 each row's Rounding.
template <class T> struct Scratch {
  explicit Scratch(const Linear& layer)
      : lines(layer.tile_bytes / (kTile * kLine)),
        groups((layer.rows + kGroup<T> - 1) / kGroup<T>),
        start(layer.scratch) {}
  long block_bytes() const { return groups * lines * sizeof(Block<T>); }
  Block<T>* blocks(long group) const { return reinterpret_cast<Block<T>*>(start) + group * lines; }
  Rounding* roundings() const { return reinterpret_cast<Rounding*>(start + block_bytes()); }

  long lines, groups;
  uint8_t* start;
};

template <class T> long scratch_bytes(const Linear& layer) {
  return Scratch<T>(layer).block_bytes() + (sizeof(T) == 1 ? layer.rows * sizeof(Rounding) : 0);
}

// Calls `use` with each kCount values of a row and their place. Zeros pad the last.
template <long kCount, class Use> void each_part(const float* x, long count, const Use& use) {
  long at = 0;
  for (; at + kCount <= count; at += kCount) use(x + at, at);
  if (at == count) return;
  float padded[kCount] = {};
  std::memcpy(padded, x + at, (count - at) * sizeof(float));
  use(padded, at);
}

inline void prepare_floats(const Linear& layer, long row) {
  Block<float>* blocks = Scratch<float>(layer).blocks(row / kGroup<float>);
  each_part<kTile>(layer.input + row * layer.inputs, layer.inputs, [&](const float* x, long at) {
    std::memcpy(blocks[at / kTile].values[row % kGroup<float>], x, kLine);
  });
}

// Replaces the values whose magnitude is over the limit with zero.
inline Floats within(Floats x, float limit) { return magnitude(x) > limit ? Floats{} : x; }

// The magnitudes of those values of a row that are within a limit.
struct Sizes {
  float limit, peak, total;
  int32_t count;  // of nonzero values, since after ReLU most of a row is zero
};

inline Sizes sizes_within(const float* row, long count, float limit) {
  Floats peaks[2] = {}, totals[2] = {};
  Ints counts = {};
  each_part<kLine>(row, count, [&](const float* x, long /*at*/) {
    for (long i = 0; i < kLine / kLanes; ++i) {
      const Floats size = magnitude(within(load<Floats>(x + i * kLanes), limit));
      peaks[i % 2] = larger(peaks[i % 2], size);
      totals[i % 2] += size;
      counts -= (Ints)size > 0;
    }
  });
  return {limit, peak_of(larger(peaks[0], peaks[1])), total_of(totals[0] + totals[1]),
          total_of(counts)};
}

// Records a row's outliers, and returns the sizes of the rest.
inline Sizes set_outliers_aside(const float* row, long count, Rounding& rounding) {
  const Sizes whole = sizes_within(row, count, __builtin_inff());
  Sizes rest = whole;
  while (rest.peak * static_cast<float>(rest.count) > kSpike * rest.total) {
    const Sizes fewer = sizes_within(row, count, rest.peak / 2);
    if (whole.count - fewer.count > smaller(count / 8, kMostOutliers)) break;
    rest = fewer;
  }
  rounding.outlier_count = 0;
  if (rest.count == whole.count) return rest;
  each_part<kLine>(row, count, [&](const float* x, long at) {
    uint64_t over = 0;
    for (long i = 0; i < kLine; i += 8) {
      const __m256 size = _mm256_andnot_ps(_mm256_set1_ps(-0.F), load<__m256>(x + i));
      over |= static_cast<uint64_t>(_mm256_movemask_ps((__m256)(size > rest.limit))) << i;
    }
    for (; over; over &= over - 1) {
      const int i = __builtin_ctzll(over);
      rounding.places[rounding.outlier_count] = static_cast<int32_t>(at + i);
      rounding.outliers[rounding.outlier_count++] = x[i];
    }
  });
  return rest;
}

// The values of a run, with zeros for its outliers.
using Run = Floats[kRun / kLanes];

// Rounds a run, and returns the sum of the levels of each of its halves, repeated.
inline __m128i round_run(const Run& run, Floats scale, int8_t* to) {
  int32_t levels[kRun];
  for (long i = 0; i < kRun / kLanes; ++i)
    store(levels + i * kLanes, WIDE(cvtps_epi32)(run[i] * scale));
  const auto shorts = [&](long i) {
    return _mm256_packs_epi32(load<__m256i>(levels + i), load<__m256i>(levels + i + 8));
  };
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(shorts(0), shorts(16)),
                                                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  store(to, bytes);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
  __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4E));
  return _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xB1));
}

// Rounds the runs of one row, whose values have been scaled to at most 1.
#ifdef HAS_VNNI
struct Rounder {
  explicit Rounder(const Linear& /*layer*/) {}

  void choose_scale(const Run& /*run*/, Block<int8_t>& /*block*/, long /*row*/, long /*which*/) {}
  void round(const Run& run, Block<int8_t>& block, long row, long which) {
    const __m128i sums = round_run(run, all(127), block.values[row] + which * kRun);
    offset += _mm_cvtsi128_si32(_mm_madd_epi16(sums, _mm_set1_epi16(128)));
  }

  float step = 1.F / 127;
  int32_t offset = 0;
};
#else
// Without VNNI, each lane has two sums of 16 bits, one for each half of a run: the first two of
// every four inputs, and the other two. Each half takes the finest scale that keeps its sum exact.
//
// - The instruction clips the sum of two neighbours' products, and a weight may be 255. So the
//   two levels may add up to 128.
// - The later additions wrap, so only their end result must fit. By Cauchy and Schwarz, it is at
//   most the norm of its 16 weights times that of its 16 levels. Rounding adds up to 2 to that.
//
// A level is a whole number of the row's steps, because the instruction that widens a sum also
// multiplies it, at no extra cost.
struct Rounder {
  explicit Rounder(const Linear& layer) : norm(INT16_MAX / larger(layer.largest_norm, 1.F) - 2.1F) {
    // Values of 1 need the widest levels. With so many steps in those, a whole sum fits in 32 bits.
    const long runs = layer.tile_bytes / (kRun * kTile), most_steps = 32000 / runs;
    step = larger(2.F / 127, 4 / norm) / static_cast<float>(larger(most_steps, 1L));
  }

  void choose_scale(const Run& run, Block<int8_t>& block, long row, long which) const {
    Floats peaks = {}, squares = {};
    for (const Floats& x : run) {
      peaks = larger(peaks, larger(magnitude(x), magnitude(x + exchanged<1>(x))));
      squares += x * x;
    }
    peaks = fold<4>(larger(peaks, exchanged<1>(peaks)), larger<Floats>);
    squares = fold<4>(squares + exchanged<1>(squares), [](Floats a, Floats b) { return a + b; });
    const Floats needed =
        larger(peaks * (1 / (127 * step)), (Floats)WIDE(sqrt_ps)(squares) * (1 / (norm * step)));
    const auto steps = (Ints)WIDE(cvtps_epi32)(needed + 0.51F);
    block.runs[row][which].steps[0] = static_cast<int16_t>(steps[0]);
    block.runs[row][which].steps[1] = static_cast<int16_t>(steps[2]);
  }

  void round(const Run& run, Block<int8_t>& block, long row, long which) const {
    constexpr int32_t kShifts[] = {0, 0, 16, 16, 0, 0, 16, 16, 0, 0, 16, 16, 0, 0, 16, 16};
    auto& halves = block.runs[row][which];
    const Ints steps = (Ints)repeated(halves.steps) >> load<Ints>(kShifts) & 0xFFFF;
    const Floats scale = 1 / (to_floats(steps) * step);
    const __m128i sums = round_run(run, scale, block.values[row] + which * kRun);
    store(halves.totals, _mm_cvtsi128_si32(sums));
    store(halves.offsets, _mm_cvtsi128_si32(_mm_mullo_epi16(sums, _mm_set1_epi16(-128))));
  }

  float norm;  // the largest norm that a half's levels may have
  float step;
  int32_t offset = 0;
};
#endif

[[gnu::flatten]] inline void prepare_int8(const Linear& layer, long row) {
  const Scratch<int8_t> scratch(layer);
  const float* values = layer.input + row * layer.inputs;
  Rounding& rounding = scratch.roundings()[row];
  const Sizes rest = set_outliers_aside(values, layer.inputs, rounding);
  const float peak = larger(rest.peak, 1e-30F), shrink = 1 / peak;

  Block<int8_t>* blocks = scratch.blocks(row / kGroup<int8_t>);
  Rounder rounder(layer);
  const auto each_run = [&](const auto& use) {
    each_part<kLine>(values, layer.inputs, [&](const float* x, long at) {
      for (long which = 0; which < kLine / kRun; ++which) {
        Run run;
        for (long i = 0; i < kRun / kLanes; ++i)
          run[i] = within(load<Floats>(x + which * kRun + i * kLanes), rest.limit) * shrink;
        use(run, blocks[at / kLine], row % kGroup<int8_t>, which);
      }
    });
  };
  // There are two passes, because in a single one each run would stall waiting for its scale.
  each_run([&](auto&&... arguments) { rounder.choose_scale(arguments...); });
  each_run([&](auto&&... arguments) { rounder.round(arguments...); });
  // A value that is not finite spoils its whole row, as it would in floats.
  rounding.step = __builtin_isfinite(rest.total) ? peak * rounder.step : __builtin_nanf("");
  rounding.offset = rounder.offset;
}

}  // namespace ct2stream::KERNELS
