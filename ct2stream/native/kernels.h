// The interface of the kernels, which know nothing of CTranslate2 and start no threads.
#pragma once

#include <cstdint>

namespace ct2stream {

// A row-major matrix. Each row starts `stride` values after the one before.
template <class T> struct Rows {
  T* data;
  long stride;
  T* operator[](long row) const { return data + row * stride; }
  Rows from(long row, long column = 0) const { return {(*this)[row] + column, stride}; }
};

// Packed weights lie in tiles of kTile outputs. Each line of a tile holds the next four bytes of
// each output's weights: four int8 values, with 128 added, or one float. Zeros pad the outputs to
// whole panels, and each output's weights to whole lines.
//
// A panel has one tile in each quarter of the packed matrix. Reading the panels in order then makes
// four long streams of memory, which is faster than one.
constexpr long kLine = 64, kTile = kLine / 4, kPanel = 4 * kTile;

// An int8 matrix is packed in nibbles if each run of a row's weights lies on a grid of 16 levels,
// low + step * q. Two runs then take nine lines of a tile, and not sixteen. The first has each
// output's low, with 128 added, and step, for each run. Each of the others has the q of two lines.
constexpr long kRun = 32, kNibbleLines = 9;

// From 0 on, these match CTranslate2's ActivationType.
enum class Activation : int8_t {
  kNone = -1,
  kRelu,
  kGeluTanh,
  kSwish,
  kGelu,
  kGeluSigmoid,
  kTanh,
  kSigmoid
};

// One call of a linear layer: output = activation(input x transposed weights + bias) + residual.
struct Linear {
  long rows, inputs, outputs;
  long tile_bytes, quarter_bytes;
  uint8_t* weights;       // packed
  float largest_norm;     // the largest value that `pack` returned
  const float* divisors;  // of each output's int8 weights; null for float32
  const float* bias;      // may be null
  Activation activation;
  const float *input, *residual;  // the residual may be null
  float* output;
  uint8_t* scratch;  // aligned to a line
  bool nibbles;

  // The stored size of a tile or a quarter, given its size in whole lines. Nibbles take less.
  [[gnu::always_inline]] long held(long bytes) const {
    return nibbles ? bytes / 16 * kNibbleLines : bytes;
  }
  [[gnu::always_inline]] uint8_t* tile(long output) const {
    return weights + held(output % kPanel / kTile * quarter_bytes + output / kPanel * tile_bytes);
  }
  // One byte of an output's packed weights. A nibble is expanded to its byte.
  [[gnu::always_inline]] uint8_t byte(long output, long at) const {
    const uint8_t* own = tile(output) + output % kTile * 4;
    if (!nibbles) return own[at / 4 * kLine + at % 4];
    own += at / kLine * kNibbleLines * kLine;
    const long line = at % kLine / 4;
    const uint8_t* grid = own + at % kLine / kRun * 2;
    return grid[0] + grid[1] * (own[(1 + line / 2) * kLine + at % 4] >> line % 2 * 4 & 15);
  }
};

// No bit of a row's output depends on the other rows, or on how the rows and panels are shared out.
struct LinearKernels {
  // Packs one panel of `plain`, which is the whole row-major matrix. The fields of `layer` that
  // follow `weights` may be unset.
  float (*pack)(const Linear& layer, const void* plain, long panel);
  long (*scratch_bytes)(const Linear& layer);
  // Puts a row of the input in the scratch, as `multiply` reads it.
  void (*prepare)(const Linear& layer, long row);
  // Computes a panel of the output, once every row is prepared. For nibbles it needs `room` for
  // four tiles, aligned to a line.
  void (*multiply)(const Linear& layer, long panel, uint8_t* room);
};

// Some queries that share one head's keys and values. Every row has `size` values.
struct Head {
  const float *queries, *keys, *values;
  const int32_t* visible;  // how many keys each query sees, counting `skipped`; null for all
  float* output;
  long query_count, key_count, skipped, size;
  float scale;
};

// These limits keep the kernels' stack use under 150 KB.
constexpr long kFewQueries = 16, kFewKeys = 256, kLargestHead = 256;

// The positions in a page. For each head it has their keys, transposed, and then their values.
constexpr long kPage = 64;
constexpr long kPagedQueries = 24;

// One key-value head of one sequence.
struct PagedHead {
  void* const* pages;
  long offset;  // in values, from the start of a page
  long size;
  float scale, softcap;  // of the scores; a softcap of 0 is none
};

struct Query {
  const float* values;
  float* output;
  long first, end;  // the positions that it sees
};

// No bit of a query's output depends on the other queries.
struct PagedKernels {
  void (*put)(const PagedHead& head, long position, const float* key, const float* value);
  // Takes up to kPagedQueries queries, in order of position.
  void (*attend)(const PagedHead& head, const Query* queries, long count);
};

struct Kernels {
  LinearKernels int8, float32;
  // As `int8.pack`, but it gives up and returns false if a run does not lie on a grid.
  bool (*pack_nibbles)(const Linear& layer, const int8_t* plain, long panel);
  PagedKernels half_pages, float_pages;
  // The two multiplications of attention. c has m rows and n columns, and each value sums k terms.
  // c = scale x a x transposed b
  void (*multiply_transposed)(Rows<const float> a, Rows<const float> b, float scale, Rows<float> c,
                              long m, long n, long k);
  // c = a x b
  void (*multiply)(Rows<const float> a, Rows<const float> b, Rows<float> c, long m, long n, long k);
  // Takes up to kFewQueries and kFewKeys. So that runs of keys can be combined, it also gives the
  // base-2 logarithm of each query's total weight.
  void (*attend_few)(const Head& head, float* log_totals);
  // Takes up to `many_queries` queries, and any number of keys.
  void (*attend_many)(const Head& head);
  long many_queries;
};

// kernels.cc is compiled once for each instruction set. An old compiler skips those that it lacks.
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx_vnni {
extern const Kernels kernels __attribute__((weak));
}
namespace avx512_vnni {
extern const Kernels kernels;
}
namespace amx {
extern const Kernels kernels __attribute__((weak));
}

}  // namespace ct2stream
