// Attention without pages. Its two matrix multiplications also serve the kinds of attention that
// are left to CTranslate2.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace ct2stream::KERNELS {

// Tiles whose sums fit in the registers.
constexpr int kDotRows = kLanes == 16 ? 4 : 3, kMixRows = 6, kMixVectors = kLanes == 16 ? 4 : 2;
constexpr long kManyQueries = kMixVectors * kLanes, kKeyBlock = 64, kPrefetchFloats = 256;
constexpr float kHidden = -1e30F;

// The total of each of four vectors.
inline __m128 totals(const Floats (&vectors)[4]) {
  const auto pairs = [](Floats x, Floats y) {
    return (Floats)WIDE(unpacklo_ps)(x, y) + (Floats)WIDE(unpackhi_ps)(x, y);
  };
  const Floats fours = pairs(pairs(vectors[0], vectors[2]), pairs(vectors[1], vectors[3]));
  auto eight = load<__m256>(&fours);
  if constexpr (kLanes == 16) eight += load<__m256>(reinterpret_cast<const float*>(&fours) + 8);
  return _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
}

// Multiplies M rows of a at a time by four rows of b. It prefetches from offset `ahead` in those
// four, and moves that offset by `pace` with each vector.
template <int M, class Put>
[[gnu::always_inline]] inline void dot_rows(Rows<const float> a, const float* const (&b)[4],
                                            long ahead, long pace, long row, long m, long k,
                                            const Put& put) {
  for (; row + M <= m; row += M) {
    Floats sums[M][4] = {};
    for (long p = 0; p < k; p += kLanes, ahead += pace) {
      Floats left[M];
#pragma GCC unroll 4
      for (int i = 0; i < M; ++i) left[i] = load<Floats>(a[row + i] + p);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        __builtin_prefetch(b[j] + ahead);
        const auto right = load<Floats>(b[j] + p);
#pragma GCC unroll 4
        for (int i = 0; i < M; ++i) sums[i][j] += left[i] * right;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < M; ++i) put(row + i, totals(sums[i]));
  }
  if constexpr (M > 1) dot_rows<M - 1>(a, b, ahead, pace, row, m, k, put);
}

// Reads b once. Its four quarters are read together, because several streams of memory are faster
// than one.
inline void multiply_transposed(Rows<const float> a, Rows<const float> b, float scale,
                                Rows<float> c, long m, long n, long k) {
  const long passes = larger(1L, (m + kDotRows - 1) / kDotRows);
  const long lead = kPrefetchFloats + (passes > 1 ? k : 0);
  const long whole_k = k - k % kLanes, quarter = (n + 3) / 4;
  for (long first = 0; first < quarter; ++first) {
    long j[4];
    for (int i = 0; i < 4; ++i) j[i] = smaller(first + i * quarter, n - 1);
    const auto put = [&](long row, __m128 four) {
      for (long p = whole_k; p < k; ++p)
        for (int i = 0; i < 4; ++i) four[i] += a[row][p] * b[j[i]][p];
      for (int i = 0; i < 4; ++i) c[row][j[i]] = four[i] * scale;
    };
    dot_rows<kDotRows>(a, {b[j[0]], b[j[1]], b[j[2]], b[j[3]]}, lead, kLanes / passes, 0, m,
                       whole_k, put);
  }
}

// Puts a x b in c, or adds it, R rows and W vectors at a time. A row of a has its values `step`
// apart.
template <int R, int W, bool kAdd>
void mix_rows(Rows<const float> a, long step, Rows<const float> b, Rows<float> c, long m, long k) {
  long row = 0;
  for (; row + R <= m; row += R) {
    Floats sums[R][W] = {};
#pragma GCC unroll 24
    for (int i = 0; i < (kAdd ? R * W : 0); ++i)
      sums[i / W][i % W] = load<Floats>(c[row + i / W] + i % W * kLanes);
    for (long p = 0; p < k; ++p) {
#pragma GCC unroll 24
      for (int i = 0; i < R * W; ++i)
        sums[i / W][i % W] += a[row + i / W][p * step] * load<Floats>(b[p] + i % W * kLanes);
    }
#pragma GCC unroll 24
    for (int i = 0; i < R * W; ++i) store(c[row + i / W] + i % W * kLanes, sums[i / W][i % W]);
  }
  if constexpr (R > 1) mix_rows<R - 1, W, kAdd>(a.from(row), step, b, c.from(row), m - row, k);
}

inline void multiply(Rows<const float> a, Rows<const float> b, Rows<float> c, long m, long n,
                     long k) {
  long j = 0;
  for (; j + kMixVectors * kLanes <= n; j += kMixVectors * kLanes)
    mix_rows<kMixRows, kMixVectors, false>(a, 1, b.from(0, j), c.from(0, j), m, k);
  for (; j + kLanes <= n; j += kLanes)
    mix_rows<kMixRows, 1, false>(a, 1, b.from(0, j), c.from(0, j), m, k);
  for (; j < n; ++j) {
    for (long i = 0; i < m; ++i) {
      c[i][j] = 0;
      for (long p = 0; p < k; ++p) c[i][j] += a[i][p] * b[p][j];
    }
  }
}

inline long keys_seen(const Head& head, long query) {
  const long seen = head.visible ? head.visible[query] - head.skipped : head.key_count;
  return larger(0L, smaller(seen, head.key_count));
}

inline void attend_few(const Head& head, float* log_totals) {
  const long m = head.query_count, n = head.key_count, size = head.size;
  alignas(Floats) float scores[kFewQueries][kFewKeys];
  multiply_transposed({head.queries, size}, {head.keys, size}, head.scale * kLog2E,
                      {scores[0], kFewKeys}, m, n, size);
  for (long i = 0; i < m; ++i) {
    float* row = scores[i];
    const long seen = keys_seen(head, i), end = (n + kLanes - 1) / kLanes * kLanes;
    for (long j = seen; j < end; ++j) row[j] = kHidden;
    Floats peaks = all(kHidden / 2), sums = {};
    for (long j = 0; j < end; j += kLanes) peaks = larger(peaks, load<Floats>(row + j));
    const float peak = peak_of(peaks);
    for (long j = 0; j < end; j += kLanes) {
      const Floats weights = power_of_two(load<Floats>(row + j) - peak);
      store(row + j, weights);
      sums += weights;
    }
    const float total = larger(total_of(sums), 1.F);  // it is less only if no key is seen
    for (long j = 0; j < end; j += kLanes) store(row + j, load<Floats>(row + j) * (1 / total));
    log_totals[i] = peak + __builtin_log2f(total);
  }
  multiply({scores[0], kFewKeys}, {head.values, size}, {head.output, size}, m, size, n);
}

// Each lane holds a query, so the keys need no transposing and no sum crosses lanes. Keys are read
// a block at a time, with a running softmax, and those that no query sees are skipped.
inline void attend_many(const Head& head) {
  const long size = head.size;
  alignas(Floats) float queries[kLargestHead][kManyQueries], mixed[kLargestHead][kManyQueries];
  alignas(Floats) float scores[kKeyBlock][kManyQueries];
  Floats peaks[kMixVectors], sums[kMixVectors] = {};
  Ints seen[kMixVectors] = {};
  long most = 0;
  for (long i = 0; i < kManyQueries; ++i) {
    const long query = smaller(i, head.query_count - 1);
    for (long d = 0; d < size; ++d)
      queries[d][i] = head.queries[query * size + d] * (head.scale * kLog2E);
    seen[i / kLanes][i % kLanes] = static_cast<int32_t>(keys_seen(head, query));
    most = larger(most, keys_seen(head, query));
  }
  std::memset(mixed, 0, size * sizeof mixed[0]);
  for (Floats& peak : peaks) peak = all(kHidden / 2);

  for (long first = 0; first < most; first += kKeyBlock) {
    const long count = smaller(kKeyBlock, most - first);
    mix_rows<kMixRows, kMixVectors, false>({head.keys + first * size, size}, 1,
                                           {queries[0], kManyQueries}, {scores[0], kManyQueries},
                                           count, size);
    for (long v = 0, lane = 0; v < kMixVectors; ++v, lane += kLanes) {
      const auto score = [&](long j) {
        const auto key = static_cast<int32_t>(first + j);
        return key < seen[v] ? load<Floats>(scores[j] + lane) : all(kHidden);
      };
      Floats peak = peaks[v], sum = {};
      for (long j = 0; j < count; ++j) peak = larger(peak, score(j));
      for (long j = 0; j < count; ++j) {
        const Floats weight = power_of_two(score(j) - peak);
        store(scores[j] + lane, weight);
        sum += weight;
      }
      const Floats shrink = power_of_two(peaks[v] - peak);
      for (long d = 0; d < size; ++d)
        store(mixed[d] + lane, load<Floats>(mixed[d] + lane) * shrink);
      sums[v] = sums[v] * shrink + sum;
      peaks[v] = peak;
    }
    mix_rows<kMixRows, kMixVectors, true>({head.values + first * size, 1}, size,
                                          {scores[0], kManyQueries}, {mixed[0], kManyQueries}, size,
                                          count);
  }
  for (long i = 0; i < head.query_count; ++i) {
    const float share = 1 / larger(sums[i / kLanes][i % kLanes], 1.F);
    for (long d = 0; d < size; ++d) head.output[i * size + d] = mixed[d][i] * share;
  }
}

}  // namespace ct2stream::KERNELS
