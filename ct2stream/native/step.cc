// Turning a generate_batch call into one step over tokens of many sequences, with a paged KV cache.
//
// CTranslate2 gets each token as a row of length one, with no cache. Only position encodings and
// attention depend on where a token is in its sequence, so those are the functions to replace.
// Outside a step, each replacement only calls the original.
#include <algorithm>
#include <array>
#include <stdexcept>
#include <vector>

#include "accelerator.h"

namespace ct2stream {

// step.py writes these three structures.
namespace {

struct Span {
  long start, count;   // the positions to compute
  long outputs;        // how many of the last positions need logits
  void* const* pages;  // its pages up to its end, for each group of layers in turn
};

struct Layer {
  long width;      // of a token's keys
  long window;     // 0 for none
  long rope_twin;  // the first layer with the same RoPE
  long group;      // the group of layers whose pages it shares
  long offset;     // in values, from the start of a page
};

}  // namespace

struct Step {
  const Layer* layers;
  long layer_count;
  bool half;  // whether the pages hold float16
  long threads;
  const Span* spans;
  long span_count;
  const int32_t* ids;
  // It is given the logits, and fills in `tokens` and `logprobs`.
  void (*choose)(float* logits, long rows, long columns);
  const int32_t* tokens;
  const float* logprobs;
};

namespace {

using engine::In, engine::Maybe, engine::Tensor;

// A step's pass through the layers.
struct Pass {
  const Step& step;
  std::vector<long> first_rows;  // of each span
  std::vector<long> positions;   // of each row
  std::vector<void*> ropes;      // of each layer so far
  long layer = 0;

  long rows() const { return static_cast<long>(positions.size()); }
  long last_position() const { return *std::max_element(positions.begin(), positions.end()); }
};
thread_local Pass* pass = nullptr;

// The call's own ids and cache are not used. It has a row for each token that needs logits.
void decode(void* decoder, In ids, Maybe lengths, long position, void* state, Tensor* logits,
            Tensor* weights, bool wants_logits) {
  if (!role.step)
    return engine::decode(decoder, ids, lengths, position, state, logits, weights, wants_logits);
  const Step& step = *role.step;
  Pass own{step, {}, {}, std::vector<void*>(step.layer_count)};
  for (long s = 0; s < step.span_count; ++s) {
    own.first_rows.push_back(own.rows());
    for (long i = 0; i < step.spans[s].count; ++i) own.positions.push_back(step.spans[s].start + i);
  }
  const struct End {
    ~End() { pass = nullptr; }
  } end;
  pass = &own;
  engine::set_thread_count(static_cast<int>(step.threads));
  const Tensor tokens = engine::view(engine::kInt32, step.ids, {own.rows()});
  engine::decode(decoder, tokens, nullptr, -1, state, logits, nullptr, true);
  step.choose(logits->floats(), logits->shape[0], logits->columns());
}

void sample(const void* sampler, In scores, Tensor& tokens, Tensor& logprobs, long count) {
  if (!role.step) return engine::sample(sampler, scores, tokens, logprobs, count);
  const long rows = scores.shape[0];
  engine::resize(tokens, {rows, 1});
  engine::resize(logprobs, {rows, 1});
  std::copy_n(role.step->tokens, rows, static_cast<int32_t*>(tokens.data));
  std::copy_n(role.step->logprobs, rows, logprobs.floats());
}

// Keeps only the rows that need logits. If none does, the first stays, as a call must have a row.
void keep_outputs(Tensor& x) {
  const long width = x.columns();
  long kept = 0;
  for (long s = 0; s < pass->step.span_count; ++s) {
    const Span& span = pass->step.spans[s];
    const long end = pass->first_rows[s] + span.count;
    for (long row = end - span.outputs; row < end; ++row, ++kept)
      if (row != kept) std::copy_n(x.floats() + row * width, width, x.floats() + kept * width);
  }
  engine::resize(x, {std::max(kept, 1L), 1, width});
}

void decoder_layer(const void* layer, In input, Maybe lengths, Maybe memory, Maybe memory_lengths,
                   Tensor* keys, Tensor* values, Tensor* memory_keys, Tensor* memory_values,
                   Tensor& output, Tensor* weights, const void* padder, const void* memory_padder,
                   bool normalized, Tensor* position_bias, long offset) {
  if (pass && pass->layer == pass->step.layer_count)
    throw std::logic_error("the model has more layers than its pages");
  engine::decoder_layer(layer, input, lengths, memory, memory_lengths, keys, values, memory_keys,
                        memory_values, output, weights, padder, memory_padder, normalized,
                        position_bias, offset);
  if (pass && ++pass->layer == pass->step.layer_count) keep_outputs(output);
}

void add_positions(void* encoder, Tensor& x, long start) {
  if (!pass) return engine::add_positions(encoder, x, start);
  for (long s = 0; s < pass->step.span_count; ++s) {
    const Span& span = pass->step.spans[s];
    const float* rows = x.floats() + pass->first_rows[s] * x.columns();
    Tensor part = engine::view(engine::kFloat32, rows, {1, span.count, x.columns()});
    engine::add_positions(encoder, part, span.start);
  }
}

// The tables of sines and cosines are large, so layers with the same RoPE share one. Asking for the
// step's last position makes CTranslate2 extend the table that far.
void apply_rope(void* rope, Tensor& x, long offset, bool for_flash_attention) {
  if (!pass) return engine::apply_rope(rope, x, offset, for_flash_attention);
  pass->ropes[pass->layer] = rope;
  void* twin = pass->ropes[pass->step.layers[pass->layer].rope_twin];
  engine::apply_rope(twin, x, pass->last_position(), false);
}

// `sines` and `cosines` are the last position's rows of those tables.
void rotate(const engine::Rotary& how, In x, In sines, In cosines, Tensor& y, bool transposed) {
  if (!pass) return engine::rotate(how, x, sines, cosines, y, transposed);
  constexpr long kRowsAtOnce = 32;
  const Pass& own = *pass;
  const long size = x.columns(), heads = x.size / size / own.rows(), last = own.last_position();
  const long turning = sines.columns(), pairs = turning / 2;
  const auto turn = [&](long row, auto first_of, auto second_of) {
    const float* sin = sines.floats() - (last - own.positions[row]) * turning;
    const float* cos = cosines.floats() - (last - own.positions[row]) * turning;
    for (long head = row * heads; head < (row + 1) * heads; ++head) {
      const float* __restrict from = x.floats() + head * size;
      float* __restrict to = y.floats() + head * size;
      for (long i = 0; i < pairs; ++i) {
        const long a = first_of(i), b = second_of(i);
        to[a] = from[a] * cos[a] - from[b] * sin[a];
        to[b] = from[b] * cos[b] + from[a] * sin[b];
      }
      std::copy(from + turning, from + size, to + turning);
    }
  };
  engine::resize(y, x.shape);
  in_parallel(parts(own.rows(), kRowsAtOnce), [&](long part) {
    for (long row = part * kRowsAtOnce; row < std::min(own.rows(), (part + 1) * kRowsAtOnce); ++row)
      if (how.interleaved) {
        turn(row, [](long i) { return 2 * i; }, [](long i) { return 2 * i + 1; });
      } else {
        turn(row, [](long i) { return i; }, [&](long i) { return i + pairs; });
      }
  });
}

}  // namespace

bool in_step() { return pass != nullptr; }

void attend_in_step(In queries, In keys, In values, float scale, float softcap, Tensor& output) {
  const Pass& own = *pass;
  const Step& step = own.step;
  const Layer& layer = step.layers[own.layer];
  if (keys.size != own.rows() * layer.width || values.size != keys.size)
    throw std::logic_error("a layer's keys are not as wide as its pages");
  const PagedKernels& kernels = step.half ? role.kernels->half_pages : role.kernels->float_pages;
  const long size = keys.columns(), heads = layer.width / size, sharers = queries.size / keys.size;
  const auto head_of = [&](const Span& span, long head) {
    void* const* pages = span.pages + layer.group * parts(span.start + span.count, kPage);
    return PagedHead{pages, layer.offset + head * 2 * kPage * size, size, scale, softcap};
  };

  in_parallel(step.span_count * heads, [&](long task) {
    const Span& span = step.spans[task / heads];
    const PagedHead head = head_of(span, task % heads);
    for (long i = 0; i < span.count; ++i) {
      const long at = ((own.first_rows[task / heads] + i) * heads + task % heads) * size;
      kernels.put(head, span.start + i, keys.floats() + at, values.floats() + at);
    }
  });

  // A key-value head has `sharers` queries for each token. A task takes a run of those.
  struct Task {
    long span, head, first;
  };
  std::vector<Task> tasks;
  for (long s = 0; s < step.span_count; ++s)
    for (long head = 0; head < heads; ++head)
      for (long first = 0; first < step.spans[s].count * sharers; first += kPagedQueries)
        tasks.push_back({s, head, first});
  engine::resize(output, queries.shape);
  in_parallel(static_cast<long>(tasks.size()), [&](long index) {
    const Task& task = tasks[index];
    const Span& span = step.spans[task.span];
    const long count = std::min(kPagedQueries, span.count * sharers - task.first);
    std::array<Query, kPagedQueries> run{};
    for (long i = 0; i < count; ++i) {
      const long row = own.first_rows[task.span] + (task.first + i) / sharers;
      const long at = ((row * heads + task.head) * sharers + (task.first + i) % sharers) * size;
      const long end = own.positions[row] + 1;
      const long first = layer.window ? std::max(0L, end - layer.window) : 0;
      run[i] = {queries.floats() + at, output.floats() + at, first, end};
    }
    kernels.attend(head_of(span, task.head), run.data(), count);
  });
}

void redirect_steps() {
  engine::decode.redirect(decode);
  engine::sample.redirect(sample);
  engine::decoder_layer.redirect(decoder_layer);
  engine::add_positions.redirect(add_positions);
  engine::apply_rope.redirect(apply_rope);
  engine::rotate.redirect(rotate);
}

}  // namespace ct2stream
