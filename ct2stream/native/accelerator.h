// The declarations that the accelerator's source files share.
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

struct Step;

// How the accelerator treats one loaded model.
struct Role {
  const Kernels* kernels;  // null for a model that ct2stream did not load
  const Step* step;        // what each of its calls computes; null if they run as usual
};
inline thread_local Role role{};     // of the model that this thread is a worker of
inline thread_local Role opening{};  // of the model that this thread is loading

void redirect_linear();
void redirect_attention();
void redirect_steps();

// Replaces a matrix of float32 or int8 with its packed form, and frees the original.
void pack(const Kernels& kernels, engine::Tensor& weights);
// Runs a layer whose weights are packed.
void apply_linear(const Kernels& kernels, const engine::Dense& dense, engine::In input,
                  engine::Tensor& output, engine::Maybe residual);

// The keys may have fewer heads than the queries.
void attend(const Kernels& kernels, engine::In queries, engine::In keys, engine::In values,
            engine::Maybe visible, float scale, engine::Tensor& output);

bool in_step();
// Puts the step's keys and values in their pages, and computes attention over the pages.
void attend_in_step(engine::In queries, engine::In keys, engine::In values, float scale,
                    float softcap, engine::Tensor& output);

}  // namespace ct2stream

#define EXPORTED extern "C" __attribute__((visibility("default")))
