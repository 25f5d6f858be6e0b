// The replacements for attention. On any thread but our workers, each only calls the original.
#include <algorithm>
#include <cmath>

#include "accelerator.h"

namespace ct2stream {
namespace {

using engine::In, engine::Maybe, engine::Shape, engine::Tensor;

// CTranslate2 repeats each key-value head for the query heads of its group. We skip that, and
// `matmul` and `attention` treat a group's queries as extra rows of one head.
void tile(const engine::Tile& how, Tensor& x) {
  const bool heads = x.rank() == 5 && how.axis == 2 && x.shape[2] == 1;
  if (!role.kernels || !heads) engine::tile(how, x);
}

void matmul(const engine::MatMul& how, In a, In b, Tensor& c) {
  const bool floats = a.type == engine::kFloat32 && a.size && b.size;
  if (!role.kernels || !floats || how.transpose_a || a.rank() < 3 || b.rank() != a.rank())
    return engine::matmul(how, a, b, c);
  const long heads = b.matrices(), k = a.columns(), m = a.size / k / heads;
  const long n = how.transpose_b ? b.rows() : b.columns();
  Shape shape = a.shape;
  shape.back() = n;
  if (m > kFewQueries || (!how.transpose_b && how.scale != 1)) {
    engine::matmul(how, engine::view(a.type, a.data, {heads, m, k}), b, c);
    return engine::resize(c, shape);
  }
  engine::resize(c, shape);
  const Kernels* kernels = role.kernels;
  in_parallel(heads, [&](long head) {
    const Rows<const float> left{a.floats() + head * m * k, k};
    const Rows<const float> right{b.floats() + head * n * k, b.columns()};
    const Rows<float> product{c.floats() + head * m * n, n};
    if (how.transpose_b) {
      kernels->multiply_transposed(left, right, how.scale, product, m, n, k);
    } else {
      kernels->multiply(left, right, product, m, n, k);
    }
  });
}

void attention(In queries, In keys, In values, Maybe visible, Maybe relative_keys,
               Maybe asymmetric_keys, Maybe relative_values, Maybe relative_bias, long left,
               long right, long farthest, Tensor& output, Tensor* weights, bool normalized,
               float scale, bool decoder, bool cached, long beams, void* alibi,
               Tensor* position_bias, bool interleaved, long window, long offset, float softcap,
               long buckets, bool for_fused_attention) {
  if (in_step()) return attend_in_step(queries, keys, values, scale, softcap, output);
  const bool relative = relative_keys || asymmetric_keys || relative_values || relative_bias;
  const bool plain = !relative && !weights && !alibi && !interleaved && !window && softcap == 0;
  if (role.kernels && plain && queries.size && keys.size && queries.columns() <= kLargestHead)
    return attend(*role.kernels, queries, keys, values, visible, scale, output);
  engine::attention(queries, keys, values, visible, relative_keys, asymmetric_keys, relative_values,
                    relative_bias, left, right, farthest, output, weights, normalized, scale,
                    decoder, cached, beams, alibi, position_bias, interleaved, window, offset,
                    softcap, buckets, for_fused_attention);
}

// Adds up one query's results from each run of keys, weighted by the run's share of the attention.
void combine(Rows<const float> runs, Rows<const float> log_totals, long count, float* output,
             long size) {
  float peak = *log_totals[0], total = 0;
  for (long run = 1; run < count; ++run) peak = std::max(peak, *log_totals[run]);
  for (long run = 0; run < count; ++run) total += std::exp2(*log_totals[run] - peak);
  std::fill_n(output, size, 0.F);
  for (long run = 0; run < count; ++run) {
    const float share = std::exp2(*log_totals[run] - peak) / total;
    for (long d = 0; d < size; ++d) output[d] += share * runs[run][d];
  }
}

}  // namespace

// The work is divided by the shapes alone, so the number of threads never changes the result.
void attend(const Kernels& kernels, In queries, In keys, In values, Maybe visible, float scale,
            Tensor& output) {
  const long key_count = keys.rows();
  const long heads = keys.matrices(), size = keys.columns(), rows = queries.size / size / heads;
  engine::resize(output, queries.shape);
  const auto part = [&](long head, long row, long row_count, long key, long count, float* to) {
    const long query = head * rows + row;
    const auto start = [&](In x) { return x.floats() + (head * x.rows() + key) * size; };
    const auto* seen = visible ? static_cast<const int32_t*>(visible->data) + query : nullptr;
    return Head{queries.floats() + query * size,
                start(keys),
                start(values),
                seen,
                to + query * size,
                std::min(row_count, rows - row),
                std::min(count, key_count - key),
                key,
                size,
                scale};
  };
  if (rows > kFewQueries) {
    const long each = kernels.many_queries, blocks = parts(rows, each);
    return in_parallel(heads * blocks, [&](long i) {
      kernels.attend_many(part(i / blocks, i % blocks * each, each, 0, key_count, output.floats()));
    });
  }
  // In decoding there may be fewer heads than threads, so the keys are divided among threads too.
  const long runs = parts(key_count, kFewKeys), each = parts(key_count, runs), all = heads * rows;
  std::vector<float> results(runs * output.size), log_totals(runs * all);
  in_parallel(heads * runs, [&](long i) {
    const long head = i / runs, run = i % runs;
    kernels.attend_few(part(head, 0, rows, run * each, each, &results[run * output.size]),
                       &log_totals[run * all + head * rows]);
  });
  for (long row = 0; row < all; ++row)
    combine({&results[row * size], output.size}, {&log_totals[row], all}, runs,
            output.floats() + row * size, size);
}

void redirect_attention() {
  engine::tile.redirect(tile);
  engine::matmul.redirect(matmul);
  engine::attention.redirect(attention);
}

}  // namespace ct2stream
