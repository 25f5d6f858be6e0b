// A linear layer's weights: packing them, and reading them back as vectors.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace ct2stream::KERNELS {

constexpr long kPerTile = kTile / kLanes;  // vectors
constexpr long kSteps = kLine / 4;         // the lines of a tile that multiply one Block
constexpr long kLead = 1024;               // bytes between a weight's prefetch and its use

// The largest norm of the 16 weights that go into one 16-bit sum: see `Rounder`.
inline float largest_norm(const uint8_t* weights, long bytes) {
  int32_t most = 0;
  for (long run = 0; run < bytes; run += kRun * kTile) {
    int32_t squares[kLine / 2] = {};
    for (long line = run; line < run + kRun * kTile; line += kLine) {
      for (long i = 0; i < kLine / 2; ++i) {
        const auto a = static_cast<int16_t>(weights[line + 2 * i] - 128);
        const auto b = static_cast<int16_t>(weights[line + 2 * i + 1] - 128);
        squares[i] += a * a + b * b;
      }
    }
    for (const int32_t square : squares) most = larger(most, square);
  }
  return __builtin_sqrtf(static_cast<float>(most));
}

template <class T> float pack(const Linear& layer, const void* plain, long panel) {
  constexpr uint32_t kZero = sizeof(T) == 1 ? 0x80808080 : 0;
  const long bytes = layer.inputs * sizeof(T);
  float norm = 0;
  for (long first = panel * kPanel; first < (panel + 1) * kPanel; first += kTile) {
    uint8_t* tile = layer.tile(first);
    for (long at = 0; at < layer.tile_bytes / kTile; at += kLine) {
      for (long i = 0; i < kTile; ++i) {
        const long output = first + i;
        uint32_t fours[kSteps] = {};
        if (output < layer.outputs) {
          const uint8_t* from = static_cast<const uint8_t*>(plain) + output * bytes + at;
          bytes - at >= kLine ? std::memcpy(fours, from, kLine)
                              : std::memcpy(fours, from, bytes - at);
        }
        for (long step = 0; step < kSteps; ++step)
          store(tile + at * kTile + step * kLine + 4 * i, fours[step] ^ kZero);
      }
    }
    if (sizeof(T) == 1) norm = larger(norm, largest_norm(tile, layer.tile_bytes));
  }
  return norm;
}

// Finds the q of each weight of a run, and its grid. The step is at least a 15th of the range, and
// usually no more, so the search seldom takes a second try.
inline bool find_grid(const uint8_t (&run)[kRun], uint8_t (&q)[kRun], uint8_t* grid) {
  uint8_t low = 255, high = 0;
  for (const uint8_t weight : run) low = smaller(low, weight), high = larger(high, weight);
  const int range = high - low;
  for (int step = larger((range + 14) / 15, 1); step <= larger(range, 1); ++step) {
    // For a multiple of the step, this divides exactly.
    const auto inverse = static_cast<uint16_t>((4096 + step - 1) / step);
    uint8_t off = 0;
    for (long i = 0; i < kRun; ++i) {
      const uint8_t above = run[i] - low;
      q[i] = static_cast<uint16_t>(above * inverse) >> 12;
      off |= static_cast<uint8_t>(q[i] * step) ^ above;
    }
    grid[0] = low, grid[1] = step;
    if (!off) return true;
  }
  return false;
}

inline bool pack_nibbles(const Linear& layer, const int8_t* plain, long panel) {
  for (long output = panel * kPanel; output < (panel + 1) * kPanel; ++output) {
    for (long at = 0; at < layer.tile_bytes / kTile; at += kRun) {
      // Padding is only ever multiplied by zero, so it may be any value on the grid.
      uint8_t run[kRun] = {}, q[kRun];
      if (output < layer.outputs && at < layer.inputs) {
        const int8_t* from = plain + output * layer.inputs + at;
        std::memset(run, *from, kRun);
        layer.inputs - at >= kRun ? std::memcpy(run, from, kRun)
                                  : std::memcpy(run, from, layer.inputs - at);
      }
      for (uint8_t& weight : run) weight ^= 128;
      const long which = at % kLine / kRun;
      uint8_t* to = layer.tile(output) + at / kLine * kNibbleLines * kLine + output % kTile * 4;
      if (!find_grid(run, q, to + 2 * which)) return false;
      for (long i = 0; i < kRun; i += 8) {
        const uint32_t both = load<uint32_t>(q + i) | load<uint32_t>(q + i + 4) << 4;
        store(to + (1 + (which * kRun + i) / 8) * kLine, both);
      }
    }
  }
  return true;
}

// The next kSteps lines of some tiles that lie side by side. A `vector` counts across them all.
template <bool kNibbles> struct Lines {
  Rows<const uint8_t> tiles;

  // Nibbles expand to exactly the bytes of the int8 matrix, so the sums are the same.
  template <class Vector> [[gnu::always_inline]] Vector weights(long vector, long line) const {
    if constexpr (kNibbles) {
      const long run = line / (kRun / 4);
      return (Vector)(q(vector, line) * steps(vector, run) + lows<true>(vector, run));
    } else {
      return load<Vector>(at(vector, line));
    }
  }
  [[gnu::always_inline]] Shorts q(long vector, long line) const {
    return load<Shorts>(at(vector, 1 + (line >> 1))) >> (line & 1) * 4 & 0x0F0F;
  }
  // These repeat each output's step or low across its lane, in every 16 bits or in every byte.
  [[gnu::always_inline]] Shorts steps(long vector, long run) const {
    return spread<false>(vector, 2 * run + 1);
  }
  template <bool kBytes> [[gnu::always_inline]] Shorts lows(long vector, long run) const {
    return spread<kBytes>(vector, 2 * run);
  }

  Lines after(long blocks) const {
    return {tiles.from(0, blocks * (kNibbles ? kNibbleLines : kSteps) * kLine)};
  }
  [[gnu::always_inline]] const uint8_t* at(long vector, long line) const {
    return tiles[vector / kPerTile] + vector % kPerTile * sizeof(Bits) + line * kLine;
  }
  template <bool kBytes> [[gnu::always_inline]] Shorts spread(long vector, long byte) const {
    const auto places =
        (Shorts)(lane_numbers() % 4 * 0x04040404) + static_cast<uint16_t>(byte * 0x0101);
    return (Shorts)WIDE(shuffle_epi8)(load<Bits>(at(vector, 0)),
                                      (Bits)(kBytes ? places : places | 0x8000));
  }
};

// A cursor that moves through those tiles for one group of rows, and prefetches ahead.
template <bool kNibbles> struct Tiles {
  Lines<kNibbles> lines;
  Rows<const uint8_t> ahead;  // what to prefetch of each
  long pace;                  // how far that moves with each line

  [[gnu::always_inline]] void prefetch(long vector) const {
    if (vector % kPerTile == 0) __builtin_prefetch(ahead[vector / kPerTile]);
  }
  void next_line() { ahead.data += pace; }
  void next_block() { lines = lines.after(1); }
};

// Writes out a panel of nibbles as four tiles of int8.
inline void unpack(const Linear& layer, long panel, uint8_t* to) {
  for (long first = panel * kPanel; first < (panel + 1) * kPanel; first += kTile) {
    Lines<true> lines{{layer.tile(first), 0}};
    for (const uint8_t* end = to + layer.tile_bytes; to < end; lines = lines.after(1)) {
      UNROLL for (long line = 0; line < kNibbleLines; ++line)
          __builtin_prefetch(lines.at(0, line) + kLead);
      // All of a run is read before any is written, or each line would read its grids again.
      UNROLL for (long run = 0; run < kSteps; run += kRun / 4, to += kRun * kTile) {
        UNROLL for (long v = 0; v < kPerTile; ++v) {
          Bits weights[kRun / 4];
          UNROLL for (long i = 0; i < kRun / 4; ++i) weights[i] = lines.weights<Bits>(v, run + i);
          UNROLL for (long i = 0; i < kRun / 4; ++i)
              store(to + i * kLine + v * sizeof(Bits), weights[i]);
        }
      }
    }
  }
}

}  // namespace ct2stream::KERNELS
