// A linear layer on packed weights, for any number of rows, in int8 and in float32.
//
// Each lane of a vector holds one output, so no sum crosses lanes. An int8 sum is exact, and a
// float sum runs through the inputs in order. That is why a row's neighbours change none of its
// bits.
#pragma once

#include "activations.h"
#include "kernels.h"
#include "linear_inputs.h"
#include "linear_weights.h"
#include "vectors.h"

namespace ct2stream::KERNELS {

// The sums of a group's rows, as int32 or as the bits of floats.
using Sums = Rows<Ints>;

// It stops the compiler from reordering a chain of additions, which would spill the registers.
#ifndef KEEP_IN_REGISTER
#define KEEP_IN_REGISTER(vector) asm("" : "+v"(vector))
#endif

// Multiplies one line of weights by four bytes of each of R rows, for V vectors of outputs. With
// kQ, it multiplies the weights' 4-bit q values instead.
template <bool kQ, int R, int V, class T, bool kNibbles, class Vector, class Add>
[[gnu::always_inline]] inline void add_step(const Block<T>& block, long step,
                                            Tiles<kNibbles>& tiles, Vector (&sums)[R][V],
                                            const Add& add) {
  Vector weights[V];
  UNROLL for (int v = 0; v < V; ++v) {
    tiles.prefetch(v);
    weights[v] =
        kQ ? (Vector)tiles.lines.q(v, step) : tiles.lines.template weights<Vector>(v, step);
  }
  UNROLL for (int r = 0; r < R; ++r) {
    const auto input = (Vector)repeated(block.values[r] + step * (Block<T>::kValues / kSteps));
    UNROLL for (int v = 0; v < V; ++v) sums[r][v] = add(sums[r][v], weights[v], input);
  }
  tiles.next_line();
}

template <int R, int V, class Vector, class T, bool kNibbles, class Add>
[[gnu::always_inline]] inline void sum_in_registers(const Block<T>* blocks, long count,
                                                    Tiles<kNibbles> tiles, Sums to,
                                                    const Add& add) {
  Vector sums[R][V];
  UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Vector{};
  for (const Block<T>* block = blocks; block < blocks + count; ++block, tiles.next_block()) {
    constexpr long kAtOnce = kNibbles ? kRun / 4 : 1;  // lines that share their grids
#pragma GCC unroll 1
    for (long part = 0; part < kSteps / kAtOnce; ++part) {
      UNROLL for (long i = 0; i < kAtOnce; ++i) {
        add_step<false>(*block, part * kAtOnce + i, tiles, sums, add);
      }
    }
  }
  UNROLL for (int i = 0; i < R * V; ++i) to[i / V][i % V] = (Ints)sums[i / V][i % V];
}

template <int R, int V>
void sum(const Block<float>* blocks, long count, Tiles<false> tiles, Sums to) {
  sum_in_registers<R, V, Floats>(blocks, count, tiles, to, [](Floats sum, Floats a, Floats b) {
    return (Floats)WIDE(fmadd_ps)(a, b, sum);
  });
}

#ifdef HAS_VNNI
template <int R, int V, bool kNibbles>
void sum(const Block<int8_t>* blocks, long count, Tiles<kNibbles> tiles, Sums to) {
  sum_in_registers<R, V, Ints>(blocks, count, tiles, to, [](Ints sum, Ints weights, Ints levels) {
    return (Ints)WIDE(dpbusd_epi32)((Bits)sum, (Bits)weights, (Bits)levels);
  });
}
#else
// Widening each product to 32 bits would double the time, so a whole run is summed in 16 bits
// first. Nibbles are not unpacked. Their grid is applied to the sum, which wraps to the same bits.
template <int R, int V, bool kNibbles>
void sum(const Block<int8_t>* blocks, long count, Tiles<kNibbles> tiles, Sums to) {
  const auto add = [](Bits sum, Bits weights, Bits levels) {
    sum = WIDE(add_epi16)(sum, WIDE(maddubs_epi16)(weights, levels));
    KEEP_IN_REGISTER(sum);
    return sum;
  };
  Ints totals[R][V];
  UNROLL for (int i = 0; i < R * V; ++i) totals[i / V][i % V] = Ints{};
  for (const Block<int8_t>* block = blocks; block < blocks + count; ++block, tiles.next_block()) {
#pragma GCC unroll 1
    for (long run = 0; run < kLine / kRun; ++run) {
      Bits sums[R][V];
      UNROLL for (int i = 0; i < R * V; ++i) {
        sums[i / V][i % V] = kNibbles ? Bits{} : repeated(block->runs[i / V][run].offsets);
      }
      UNROLL for (long step = 0; step < kRun / 4; ++step) {
        add_step<kNibbles>(*block, run * (kRun / 4) + step, tiles, sums, add);
      }
      UNROLL for (int i = 0; i < R * V; ++i) {
        const auto& halves = block->runs[i / V][run];
        if constexpr (kNibbles) {
          const Shorts lows = tiles.lines.template lows<false>(i % V, run) - 128;
          const Shorts above = (Shorts)sums[i / V][i % V] * tiles.lines.steps(i % V, run);
          sums[i / V][i % V] = (Bits)(above + lows * (Shorts)repeated(halves.totals));
        }
        totals[i / V][i % V] += (Ints)WIDE(madd_epi16)(sums[i / V][i % V], repeated(halves.steps));
      }
    }
  }
  UNROLL for (int i = 0; i < R * V; ++i) to[i / V][i % V] = totals[i / V][i % V];
}
#endif

// `sum` for a number of rows that is R or less.
template <int R, int V, class T, bool kNibbles>
void sum_rows(long rows, const Block<T>* blocks, long count, const Tiles<kNibbles>& tiles,
              Sums to) {
  if constexpr (R > 1) {
    if (rows < R) return sum_rows<R - 1, V>(rows, blocks, count, tiles, to);
  }
  sum<R, V>(blocks, count, tiles, to);
}

#ifdef HAS_AMX
inline void configure_amx() {
  // Palette 1. Tiles 0 to 3 are sums, 4 is the input, and 5 and 6 are weights.
  static constexpr struct alignas(kLine) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  // GCC 12 does not know how much memory AMX's instructions read.
  asm volatile("" : : "r"(&kShapes) : "memory");
  _tile_loadconfig(&kShapes);
}

// A Block already has the layout of an AMX tile, and so do its lines of weights. The unused rows of
// a partial group are multiplied too, but never read. The weights bypass the L1 cache, so that the
// input stays in it.
inline void sum_with_amx(const Block<int8_t>* blocks, long count, const Tiles<false>& tiles,
                         Sums to) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (long i = 0; i < count; ++i) {
    const auto weights = tiles.lines.after(i).tiles;
    const auto ahead = tiles.ahead.from(0, i * kSteps * tiles.pace);
    for (long at = 0; at < kSteps * tiles.pace; at += kLine)
      for (long tile = 0; tile < 4; ++tile) __builtin_prefetch(ahead[tile] + at, 0, 2);
    _tile_loadd(4, blocks[i].values, kLine);
    _tile_stream_loadd(5, weights[0], kLine);
    _tile_dpbsud(0, 4, 5);
    _tile_stream_loadd(6, weights[1], kLine);
    _tile_dpbsud(1, 4, 6);
    _tile_stream_loadd(5, weights[2], kLine);
    _tile_dpbsud(2, 4, 5);
    _tile_stream_loadd(6, weights[3], kLine);
    _tile_dpbsud(3, 4, 6);
  }
  _tile_stored(0, &to[0][0], to.stride * kLine);
  _tile_stored(1, &to[0][1], to.stride * kLine);
  _tile_stored(2, &to[0][2], to.stride * kLine);
  _tile_stored(3, &to[0][3], to.stride * kLine);
}
#endif

// Turns the sums of a panel into its outputs.
class Finisher {
 public:
  template <bool kNibbles>
  Finisher(const Linear& layer, long first, Lines<kNibbles> lines)
      : layer_(layer),
        first_(first),
        count_(smaller(kPanel, layer.outputs - first)),
        tiles_(lines.tiles),
        nibbles_(kNibbles) {
    for (long i = 0; i < count_ && layer.divisors; ++i) steps_[i] = 1 / layer.divisors[first + i];
    for (long i = 0; i < count_ && layer.bias; ++i) bias_[i] = layer.bias[first + i];
  }

  // The rows of the output are too far apart for the processor to prefetch by itself.
  void prefetch(long row, long rows) const {
    for (long r = row; r < row + rows; ++r)
      for (long i = 0; i < count_; i += kTile)
        __builtin_prefetch(layer_.output + r * layer_.outputs + first_ + i);
  }

  // One function serves every shape of kernel, so that the compiler cannot round them differently.
  // `roundings` is null for floats.
  [[gnu::noinline, gnu::flatten]] void finish(Sums sums, const Rounding* roundings, long row,
                                              long rows) const {
    with_activation(layer_.activation, [&](const auto& activate) {
      for (long r = 0; r < rows; ++r) {
        Floats y[kVectors];
        UNROLL for (long v = 0; v < kVectors; ++v) y[v] = (Floats)sums[r][v];
        if (roundings) rescale(y, roundings[row + r]);
        UNROLL for (long v = 0; v < kVectors; ++v) {
          y[v] = activate(y[v] + load<Floats>(bias_ + v * kLanes));
        }
        put(y, (row + r) * layer_.outputs + first_);
      }
    });
  }

 private:
  static constexpr long kVectors = kPanel / kLanes;

  // Turns an int8 row's integer sums into floats, and adds the products of its outliers.
  void rescale(Floats (&y)[kVectors], const Rounding& rounding) const {
    using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
    const uint32_t offset = rounding.offset;
    UNROLL for (Floats& sum : y) sum = to_floats((Ints)((Words)sum - offset)) * rounding.step;
    for (int i = 0; i < rounding.outlier_count; ++i) {
      const long place = rounding.places[i];
      const long block = place / kLine, line = place % kLine / 4;
      UNROLL for (long v = 0; v < kVectors; ++v) {
        const auto fours = nibbles_ ? Lines<true>{tiles_}.after(block).weights<Ints>(v, line)
                                    : Lines<false>{tiles_}.after(block).weights<Ints>(v, line);
        y[v] += to_floats((fours >> (place % 4 * 8) & 255) - 128) * rounding.outliers[i];
      }
    }
    UNROLL for (long v = 0; v < kVectors; ++v) y[v] *= load<Floats>(steps_ + v * kLanes);
  }

  // The last panel may be wider than what is left of a row.
  void put(const Floats (&y)[kVectors], long at) const {
    const float* residual = layer_.residual ? layer_.residual + at : nullptr;
    float padded[kPanel];
    float* to = count_ == kPanel ? layer_.output + at : padded;
    if (residual && to == padded) {
      for (long i = 0; i < kPanel; ++i) padded[i] = i < count_ ? residual[i] : 0;
      residual = padded;
    }
    UNROLL for (long v = 0; v < kVectors; ++v) {
      store(to + v * kLanes, residual ? y[v] + load<Floats>(residual + v * kLanes) : y[v]);
    }
    if (to == padded) std::memcpy(layer_.output + at, padded, count_ * sizeof(float));
  }

  const Linear& layer_;
  long first_, count_;
  Rows<const uint8_t> tiles_;
  bool nibbles_;
  float steps_[kPanel] = {}, bias_[kPanel] = {};
};

// Takes each group of rows through the panel, kWidth outputs at a time. The panel's weights are
// those of `layer`, or else a copy that is `unpacked`.
template <class T, long kWidth, bool kNibbles, class Sum>
void multiply_by(const Linear& layer, long panel, const uint8_t* unpacked, const Sum& sum_group) {
  const Scratch<T> scratch(layer);
  const long first = panel * kPanel;
  const long tile_bytes = layer.held(layer.tile_bytes), stride = layer.held(layer.quarter_bytes);
  // While the groups go through this panel, each prefetches its share of the next.
  const long lead = scratch.groups == 1 && !unpacked ? kLead : tile_bytes;
  const long pace = (layer.held(kLine) + scratch.groups - 1) / scratch.groups;
  const auto tiles_from = [&](long output, long ahead) -> Tiles<kNibbles> {
    const uint8_t* own = layer.tile(first + output);
    if (!unpacked) return {{{own, stride}}, {own + ahead, stride}, pace};
    return {{{unpacked + output / kTile * layer.tile_bytes, layer.tile_bytes}},
            {own + ahead, stride},
            pace};
  };
  const Finisher finisher(layer, first, tiles_from(0, 0).lines);
  for (long group = 0; group < scratch.groups; ++group) {
    const long row = group * kGroup<T>, rows = smaller<long>(kGroup<T>, layer.rows - row);
    Ints storage[kGroup<T> * kPanel / kLanes];
    const Sums sums{storage, kPanel / kLanes};
    finisher.prefetch(row, rows);
    for (long i = 0; i < kPanel; i += kWidth) {
      const auto tiles = tiles_from(i, lead + group * tile_bytes / scratch.groups);
      sum_group(rows, scratch.blocks(group), scratch.lines, tiles, sums.from(0, i / kLanes));
    }
    finisher.finish(sums, sizeof(T) == 1 ? scratch.roundings() : nullptr, row, rows);
  }
}

// With few rows, memory is the bottleneck, so several tiles are read together, which is faster.
template <class T, bool kNibbles>
void multiply_rows(const Linear& layer, long panel, const uint8_t* unpacked) {
  constexpr int kFew = kLanes == 16 ? kRowsInRegisters : 2, kWide = 4;
  if (layer.rows == 1)
    return multiply_by<T, kPanel, kNibbles>(layer, panel, unpacked,
                                            sum_rows<1, kPanel / kLanes, T, kNibbles>);
  if (layer.rows <= kFew)
    return multiply_by<T, kWide * kLanes, kNibbles>(layer, panel, unpacked,
                                                    sum_rows<kFew, kWide, T, kNibbles>);
  multiply_by<T, kGroupVectors * kLanes, kNibbles>(
      layer, panel, unpacked, sum_rows<kRowsInRegisters, kGroupVectors, T, kNibbles>);
}

// A single group of rows reads nibbles directly. With more rows, they are unpacked once and shared.
template <class T> void multiply_panel(const Linear& layer, long panel, uint8_t* room) {
  const uint8_t* unpacked = layer.nibbles ? room : nullptr;
  if constexpr (sizeof(T) == 1) {
    if (layer.nibbles && layer.rows <= kRowsInRegisters)
      return multiply_rows<T, true>(layer, panel, nullptr);
    if (layer.nibbles) unpack(layer, panel, room);
#ifdef HAS_AMX
    if (layer.rows > kRowsInRegisters) {
      configure_amx();
      multiply_by<T, kPanel, false>(layer, panel, unpacked,
                                    [](long /*rows*/, auto... rest) { sum_with_amx(rest...); });
      _tile_release();
      return;
    }
#endif
  }
  multiply_rows<T, false>(layer, panel, unpacked);
}

}  // namespace ct2stream::KERNELS
