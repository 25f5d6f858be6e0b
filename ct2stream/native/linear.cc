// The replacements for linear layers. For a model that is not ours, each only calls the original.
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "accelerator.h"

namespace ct2stream {
namespace {

using engine::Dense, engine::In, engine::Maybe, engine::Owned, engine::Tensor;

constexpr long kRowsAtOnce = 288;    // bounds the scratch; a multiple of every kernel's group
constexpr long kRowsToPrepare = 12;  // fewer are not worth a thread

// A packed tensor keeps its type and shape. Its memory has a line with its largest norm, and then
// the tiles. It is marked by a device that does not exist, so CTranslate2 refuses to copy it.
constexpr int kPacked = -2, kPackedInNibbles = -3;

bool is_packed(In weights) { return weights.device_index <= kPacked; }

long item_bytes(In weights) { return weights.type == engine::kInt8 ? 1 : 4; }

const LinearKernels& kernels_for(const Kernels& kernels, In weights) {
  return weights.type == engine::kInt8 ? kernels.int8 : kernels.float32;
}

Linear layer_of(In weights, void* memory, int packing) {
  Linear layer{};
  layer.nibbles = packing == kPackedInNibbles;
  layer.outputs = weights.rows();
  layer.inputs = weights.columns();
  layer.tile_bytes = parts(layer.inputs * item_bytes(weights), kLine) * kLine * kTile;
  layer.quarter_bytes = parts(layer.outputs, kPanel) * layer.tile_bytes;
  layer.weights = static_cast<uint8_t*>(memory) + kLine;
  return layer;
}

// Gives each thread a run of the tasks, so that it reads memory in long streams. A thread that has
// finished its own run helps with the others. A task is told which thread has it.
template <class Task> void in_runs(long count, const Task& task) {
  struct alignas(kLine) Run {
    std::atomic<long> taken{0};
  };
  const long threads = std::min<long>(count, engine::thread_count());
  std::vector<Run> runs(threads);
  in_parallel(threads, [&](long own) {
    for (long turn = own; turn < own + threads; ++turn) {
      const long run = turn % threads, first = run * count / threads;
      for (long i = 0; (i = first + runs[run].taken++) < (run + 1) * count / threads;) task(i, own);
    }
  });
}

// MKL would pack the weights in a form that only it can read. That is allowed only for int16, which
// our kernels do not support.
bool packs_weights(int compute_type) {
  const bool allowed = !opening.kernels || compute_type == engine::kComputeInt16;
  return allowed && engine::packs_weights(compute_type);
}

// Each worker has its own layers, and the first to be made packs the weights that they share.
void make_dense(Dense* dense, const void* model, const std::string& scope, const int* activation,
                bool ends_layer) {
  engine::make_dense(dense, model, scope, activation, ends_layer);
  if (!opening.kernels || dense->packed_by_mkl) return;
  const auto variable = [&](const char* name) { return engine::variable(model, scope + name); };
  if (dense->weights != variable("/weight") || dense->bias != variable("/bias") ||
      dense->divisors != variable("/weight_scale") || dense->activation != activation)
    throw std::runtime_error(
        "the accelerator does not know this build's linear layers (CT2STREAM_NATIVE=0 is off)");
  Tensor& weights = *dense->weights;
  const bool usable = weights.type == engine::kFloat32 ||
                      (weights.type == engine::kInt8 && dense->divisors->size == weights.rows());
  if (usable && !is_packed(weights)) pack(*opening.kernels, weights);
}

void apply_dense(const Dense& dense, In input, Tensor& output, Maybe residual) {
  if (!role.kernels || !is_packed(*dense.weights))
    return engine::apply_dense(dense, input, output, residual);
  apply_linear(*role.kernels, dense, input, output, residual);
}

// Embeddings may be tied to the output matrix, and are then looked up in its packed weights.
void gather(const void* how, In table, In ids, Tensor& output) {
  if (!role.kernels || !is_packed(table)) return engine::gather(how, table, ids, output);
  const Linear layer = layer_of(table, table.data, table.device_index);
  engine::Shape shape = ids.shape;
  shape.push_back(layer.inputs);
  engine::resize(output, shape);
  const long bytes = layer.inputs * item_bytes(table);
  const uint8_t offset = table.type == engine::kInt8 ? 128 : 0;
  for (long i = 0; i < ids.size; ++i) {
    const long id = static_cast<const int32_t*>(ids.data)[i];
    if (id < 0 || id >= layer.outputs) throw std::out_of_range("a token id has no embedding");
    uint8_t* to = static_cast<uint8_t*>(output.data) + i * bytes;
    for (long at = 0; at < bytes; ++at) to[at] = layer.byte(id, at) ^ offset;
  }
}

// The size of the weights in bytes, with the given packing.
long packed_bytes(In weights, int packing) {
  const Linear layer = layer_of(weights, weights.data, packing);
  return kLine + 4 * layer.held(layer.quarter_bytes);
}

bool pack_nibbles(const Kernels& kernels, In weights, Tensor& packed) {
  if (weights.type != engine::kInt8) return false;
  engine::resize(packed, {packed_bytes(weights, kPackedInNibbles)});
  const Linear layer = layer_of(weights, packed.data, kPackedInNibbles);
  std::atomic<bool> on_grids{true};
  in_parallel(parts(layer.outputs, kPanel), [&](long panel) {
    if (on_grids && !kernels.pack_nibbles(layer, static_cast<int8_t*>(weights.data), panel))
      on_grids = false;
  });
  return on_grids;
}

}  // namespace

void pack(const Kernels& kernels, Tensor& weights) {
  const long panels = parts(weights.rows(), kPanel);
  Owned lines({packed_bytes(weights, kPacked) / item_bytes(weights)}, weights.type);
  const Linear layer = layer_of(weights, lines.data, kPacked);
  std::vector<float> norms(panels);
  in_parallel(panels, [&](long panel) {
    norms[panel] = kernels_for(kernels, weights).pack(layer, weights.data, panel);
  });
  Owned nibbles({kLine}, engine::kInt8);
  const bool on_grids = pack_nibbles(kernels, weights, nibbles);
  Owned& packed = on_grids ? nibbles : lines;
  *packed.floats() = *std::max_element(norms.begin(), norms.end());
  std::swap(weights.data, packed.data);
  std::swap(weights.capacity, packed.capacity);
  std::swap(weights.allocator, packed.allocator);
  weights.device_index = on_grids ? kPackedInNibbles : kPacked;
}

void apply_linear(const Kernels& all, const Dense& dense, In input, Tensor& output,
                  Maybe residual) {
  In weights = *dense.weights;
  const LinearKernels& kernels = kernels_for(all, weights);
  Linear layer = layer_of(weights, weights.data, weights.device_index);
  const long rows = input.size / layer.inputs;
  if (input.columns() != layer.inputs || (residual && residual->size != rows * layer.outputs))
    throw std::invalid_argument("a linear layer was given a tensor of the wrong shape");
  engine::Shape shape = input.shape;
  shape.back() = layer.outputs;
  engine::resize(output, shape);
  if (!rows) return;

  layer.largest_norm = *weights.floats();
  layer.divisors = weights.type == engine::kInt8 ? dense.divisors->floats() : nullptr;
  layer.bias = dense.bias ? dense.bias->floats() : nullptr;
  layer.activation = dense.activation ? Activation(*dense.activation) : Activation::kNone;
  layer.rows = std::min(rows, kRowsAtOnce);
  const long shared = kernels.scratch_bytes(layer), room = layer.nibbles ? 4 * layer.tile_bytes : 0;
  const Owned scratch({shared + room * engine::thread_count()}, engine::kInt8);
  layer.scratch = static_cast<uint8_t*>(scratch.data);

  for (long first = 0; first < rows; first += kRowsAtOnce) {
    layer.rows = std::min(rows - first, kRowsAtOnce);
    layer.input = input.floats() + first * layer.inputs;
    layer.output = output.floats() + first * layer.outputs;
    layer.residual = residual ? residual->floats() + first * layer.outputs : nullptr;
    in_parallel(parts(layer.rows, kRowsToPrepare), [&](long part) {
      const long end = std::min(layer.rows, (part + 1) * kRowsToPrepare);
      for (long row = part * kRowsToPrepare; row < end; ++row) kernels.prepare(layer, row);
    });
    in_runs(parts(layer.outputs, kPanel), [&](long panel, long thread) {
      kernels.multiply(layer, panel, layer.scratch + shared + thread * room);
    });
  }
}

void redirect_linear() {
  engine::packs_weights.redirect(packs_weights);
  engine::make_dense.redirect(make_dense);
  engine::apply_dense.redirect(apply_dense);
  engine::gather.redirect(gather);
}

}  // namespace ct2stream
