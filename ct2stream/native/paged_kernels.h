// Attention over a paged KV cache, in float16 or float32.
//
// Keys are stored transposed, so a lane holds one key's score, and later one output value. Each sum
// runs through the pages in order, and a key that a query does not see adds exactly zero. That is
// why a query has the same bits in a prompt and in a step, beside any other queries.
#pragma once

#include "activations.h"
#include "kernels.h"
#include "vectors.h"

namespace ct2stream::KERNELS {

using Half = uint16_t;
constexpr int kQueryGroup = 6;  // their sums fill the registers

inline float widen_one(float x) { return x; }
inline float widen_one(Half x) { return _cvtsh_ss(x); }
inline Floats widen(const float* from) { return load<Floats>(from); }
inline Floats widen(const Half* from) {
#ifdef __AVX512F__
  return _mm512_cvtph_ps(load<__m256i>(from));
#else
  return _mm256_cvtph_ps(load<__m128i>(from));
#endif
}

inline void narrow(float x, float& to) { to = x; }
inline void narrow(float x, Half& to) {
  constexpr float kLargest = 65504;
  const float finite = smaller(kLargest, larger(-kLargest, x));
  to = static_cast<Half>(_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(finite), 0)));
}

template <class T> T* keys_in(const PagedHead& head, long page) {
  return static_cast<T*>(head.pages[page]) + head.offset;
}

template <class T>
void put_in_page(const PagedHead& head, long position, const float* key, const float* value) {
  T* keys = keys_in<T>(head, position / kPage) + position % kPage;
  T* values = keys_in<T>(head, position / kPage) + (kPage + position % kPage) * head.size;
  for (long d = 0; d < head.size; ++d) {
    narrow(key[d], keys[d * kPage]);
    narrow(value[d], values[d]);
  }
}

// Each row of c becomes `kept` times itself, plus its row of a times b. If `kept` is null, c is
// overwritten.
template <class T> struct Product {
  const float* a[kQueryGroup];
  float* c[kQueryGroup];
  const float* kept;
  Rows<const T> b;
  long terms;
  const T* ahead;  // a matrix of b's size, to prefetch
};

template <int R, int V, class T> void multiply_columns(const Product<T>& it, long column) {
  Floats sums[R][V];
  UNROLL for (int i = 0; i < R * V; ++i) {
    const float* c = it.c[i / V] + column + i % V * kLanes;
    sums[i / V][i % V] = it.kept ? load<Floats>(c) * it.kept[i / V] : Floats{};
  }
  for (long p = 0, at = column; p < it.terms; ++p, at += it.b.stride) {
    Floats b[V];
    UNROLL for (int v = 0; v < V; ++v) {
      if (v * kLanes * sizeof(T) % kLine == 0) __builtin_prefetch(it.ahead + at + v * kLanes, 0, 2);
      b[v] = widen(it.b.data + at + v * kLanes);
    }
    UNROLL for (int i = 0; i < R * V; ++i) {
      sums[i / V][i % V] = WIDE(fmadd_ps)(all(it.a[i / V][p]), b[i % V], sums[i / V][i % V]);
    }
  }
  UNROLL for (int i = 0; i < R * V; ++i) {
    store(it.c[i / V] + column + i % V * kLanes, sums[i / V][i % V]);
  }
}

// Computes the product for up to R rows.
template <int R, class T> void multiply_rows(const Product<T>& it, long rows) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_rows<R - 1>(it, rows);
  }
  constexpr int kWide = kLanes == 16 || R <= 2 ? 4 : 2;
  const long columns = it.b.stride;
  long j = 0;
  for (; j + kWide * kLanes <= columns; j += kWide * kLanes) multiply_columns<R, kWide>(it, j);
  for (; j + kLanes <= columns; j += kLanes) multiply_columns<R, 1>(it, j);
  for (; j < columns; ++j) {
    for (long r = 0; r < R; ++r) {
      float sum = it.kept ? it.c[r][j] * it.kept[r] : 0;
      for (long p = 0; p < it.terms; ++p)
        sum = __builtin_fmaf(it.a[r][p], widen_one(it.b[p][j]), sum);
      it.c[r][j] = sum;
    }
  }
}

// One query's running softmax.
struct Softmax {
  static constexpr float kHidden = -1e30F;
  Floats totals = {}, peak = all(kHidden / 2);

  // Turns a page's scores into weights, and returns the factor for the earlier pages' weights.
  // The query sees the page's positions from `first` to before `end`.
  [[gnu::noinline]] float weigh(float* scores, long first, long end, const PagedHead& head) {
    Floats x[kPage / kLanes], peaks = peak, sum = {};
    UNROLL for (long v = 0; v < kPage / kLanes; ++v) {
      x[v] = load<Floats>(scores + v * kLanes) * head.scale;
      if (head.softcap != 0) x[v] = tanh(x[v] / head.softcap) * head.softcap;
      const Ints place = lane_numbers() + static_cast<int32_t>(v * kLanes);
      const auto seen =
          (place >= static_cast<int32_t>(first)) & (place < static_cast<int32_t>(end));
      x[v] = seen ? x[v] * kLog2E : all(kHidden);
      peaks = larger(peaks, x[v]);
    }
    peaks = fold<1>(peaks, larger<Floats>);
    UNROLL for (long v = 0; v < kPage / kLanes; ++v) {
      const Floats weights = power_of_two(x[v] - peaks);
      store(scores + v * kLanes, weights);
      sum += weights;
    }
    const Floats kept = power_of_two(peak - peaks);
    totals = totals * kept + sum;
    peak = peaks;
    return kept[0];
  }
};

template <class T> void attend_to_pages(const PagedHead& head, const Query* queries, long count) {
  const long size = head.size, end = queries[count - 1].end;
  Softmax softmaxes[kPagedQueries];
  for (long i = 0; i < count; ++i) std::memset(queries[i].output, 0, size * sizeof(float));
  for (long page = queries[0].first / kPage; page * kPage < end; ++page) {
    const long start = page * kPage;
    const T* keys = keys_in<T>(head, page);
    const T* values = keys + kPage * size;
    const T* next = start + kPage < end ? keys_in<T>(head, page + 1) : keys;
    for (long group = 0; group < count; group += kQueryGroup) {
      const long rows = smaller<long>(kQueryGroup, count - group);
      const long seen = smaller(kPage, queries[group + rows - 1].end - start);
      if (seen <= 0) continue;
      alignas(Floats) float scores[kQueryGroup][kPage];
      float kept[kQueryGroup];
      Product<T> scoring{{}, {}, nullptr, {keys, kPage}, size, values};
      Product<T> mixing{{}, {}, kept, {values, size}, seen, next};
      for (long r = 0; r < rows; ++r) {
        scoring.a[r] = queries[group + r].values;
        mixing.a[r] = scoring.c[r] = scores[r];
        mixing.c[r] = queries[group + r].output;
      }
      multiply_rows<kQueryGroup>(scoring, rows);
      for (long r = 0; r < rows; ++r) {
        const Query& query = queries[group + r];
        kept[r] =
            softmaxes[group + r].weigh(scores[r], query.first - start, query.end - start, head);
      }
      multiply_rows<kQueryGroup>(mixing, rows);
    }
  }
  for (long i = 0; i < count; ++i) {
    const float share = 1 / total_of(softmaxes[i].totals);
    for (long d = 0; d < size; ++d) queries[i].output[d] *= share;
  }
}

}  // namespace ct2stream::KERNELS
