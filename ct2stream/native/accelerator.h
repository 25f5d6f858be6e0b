// What the parts of the accelerator ask of each other.
#pragma once

#include <algorithm>
#include <atomic>

#include "engine.h"
#include "kernels.h"

namespace ct2stream {

inline long parts(long whole, long part) { return (whole + part - 1) / part; }

// Runs the tasks on the call's threads. Each takes the next until none is left.
template <class Task> void in_parallel(long count, const Task& task) {
  std::atomic<long> next{0};
  auto work = [&] {
    for (long index = next++; index < count; index = next++) task(index);
  };
  if (count <= 1 || engine::thread_count() == 1) return work();
  engine::run_on_threads([](void* it) { (*static_cast<decltype(work)*>(it))(); }, &work, 0, 0);
}

// What an engine gets of the accelerator.
struct Role {
  const Kernels* kernels;  // null for an engine that is not ours
  bool roomy_cache;        // its KV cache may have positions to spare
};
inline thread_local Role role{};     // of the engine that this thread works for
inline thread_local Role opening{};  // of the engine that this thread is loading

// The positions that a roomy cache is given, so that it is copied only now and then as it grows.
inline long with_room(long positions) { return positions + std::max(64L, positions / 4); }
inline thread_local long expected_positions = 0;  // what a roomy cache is known to grow to
inline thread_local long layers_begun = 0;        // in this pass through a decoder

void redirect_linear();
void redirect_attention();
void redirect_calls();
void begin_job(void* job);

// Replaces a matrix of float32 or int8 with its packed form, and frees the original.
void pack(const Kernels& kernels, engine::Tensor& weights);
// Runs a layer whose weights are packed.
void apply_linear(const Kernels& kernels, const engine::Dense& dense, engine::In input,
                  engine::Tensor& output, engine::Maybe residual);

// One row of a batch. It does not own its values.
engine::Tensor row_of(engine::In x, long row);
// Gives `to` the heads of a KV cache, for so many rows and positions.
void resize_like(engine::In cache, engine::Tensor& to, long rows, long positions);
// Copies the first `count` positions of each head to `position`.
void copy_positions(engine::In from, long count, engine::Tensor& to, long position);

// Attends to the first `key_count` positions. The keys may have fewer heads than the queries.
void attend(const Kernels& kernels, engine::In queries, engine::In keys, engine::In values,
            engine::Maybe visible, long key_count, float scale, engine::Tensor& output);

}  // namespace ct2stream

#define EXPORTED extern "C" __attribute__((visibility("default")))
