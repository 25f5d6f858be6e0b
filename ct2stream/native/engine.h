// Every private symbol and layout of CTranslate2 that the accelerator relies on.
//
// A mangled name includes its function's signature, so a function that changes is no longer found.
// No name reveals an object's layout, so each layout is tested before it is used.
//
// Even a patch release can change either. To port the accelerator to another release:
//
// 1. Change the release in pyproject.toml, set _ENGINE in accelerator.py, and run `make lock`.
// 2. Load a model. The warning names the first function that is missing. Find its new name with
//    `nm -D` on the wheel's libctranslate2, and change its declaration to match c++filt's.
// 3. Read CTranslate2's changes to layers/, decoding.cc, models/language_model.cc, storage_view.h
//    and thread_pool.cc. No check can test these assumptions, so confirm that they still hold:
//    - only Dense and Gather read a linear layer's weights, and there is no new activation;
//    - at position -1 a decoder uses no cache, and takes ids of rank 1 as rows of one token;
//    - only RoPE, the position encoder and attention depend on a row's position or other rows;
//    - RoPE is given rows of a whole table, and a call's tokens come from its Sampler alone;
//    - a Tile on axis 2 of a rank-5 tensor is used only to repeat grouped heads;
//    - a model's workers, and their layers, are made by the thread that loads it.
// 4. Run `make test test-sanitized families`, and the benchmarks.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#if !_GLIBCXX_USE_CXX11_ABI
#error "The engine's strings and vectors are libstdc++'s, so build with that library."
#endif

namespace ct2stream::engine {

// A function that CTranslate2 calls through the dynamic linker's table.
struct Symbol {
  const char* name;
  void* address = nullptr;  // of the original
  void** slot = nullptr;    // its entry in that table
  Symbol* next = first;
  static inline Symbol* first = nullptr;
  explicit Symbol(const char* name) noexcept : name(name) { first = this; }
};

template <class Signature> struct Function;
template <class Result, class... Arguments> struct Function<Result(Arguments...)> : Symbol {
  using Symbol::Symbol;
  using Pointer = Result (*)(Arguments...);
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Pointer>(address)(std::forward<Arguments>(arguments)...);
  }
  void redirect(Pointer to) const {
    __atomic_store_n(slot, reinterpret_cast<void*>(to), __ATOMIC_RELEASE);
  }
};

using Shape = std::vector<long>;
constexpr int kFloat32 = 0, kInt8 = 1, kInt32 = 3;  // DataType
constexpr int kCpu = 0;                             // Device
constexpr int kComputeInt16 = 7;                    // ComputeType

// StorageView
struct Tensor {
  int type = kFloat32, device = kCpu, device_index = 0;
  void *allocator = nullptr, *data = nullptr;
  long capacity = 0, size = 0;
  Shape shape;

  float* floats() const { return static_cast<float*>(data); }
  long rank() const { return static_cast<long>(shape.size()); }
  long rows() const { return shape[rank() - 2]; }
  long columns() const { return shape.back(); }
  long matrices() const { return size / (rows() * columns()); }
};

struct Tile {
  void* methods;
  long axis, repeats;
};

struct MatMul {
  void* methods;
  bool transpose_a, transpose_b;
  float scale;
};

struct Rotary {
  void* methods;
  long turning;
  bool interleaved, unused;  // no setting in a model's file turns the second on
};

// A linear layer. Its int8 weights are the real ones times `divisors`, one for each output.
struct Dense {
  void* methods;
  bool packed_by_mkl;
  Tensor* weights;
  const Tensor *bias, *divisors;
  char unused[0x180];
  const int* activation;
};

using In = const Tensor&;
using Maybe = const Tensor*;

// Makes a tensor that does not own its values. CTranslate2 may still write to them.
inline Tensor view(int type, const void* data, Shape shape) {
  long size = 1;
  for (const long length : shape) size *= length;
  return {type, kCpu, 0, nullptr, const_cast<void*>(data), size, size, std::move(shape)};
}

// The functions that the accelerator calls. OpenMP's come from the runtime that CTranslate2 uses.
inline Function<void(Tensor*, Shape, int type, int device)> make_tensor{
    "_ZN11ctranslate211StorageViewC1ESt6vectorIlSaIlEENS_8DataTypeENS_6DeviceE"};
inline Function<void(Tensor&, Shape)> resize{
    "_ZN11ctranslate211StorageView6resizeESt6vectorIlSaIlEE"};
inline Function<void(Tensor&)> release{"_ZN11ctranslate211StorageView7releaseEv"};
inline Function<void(Tile*, long axis, long repeats)> make_tile{"_ZN11ctranslate23ops4TileC1Ell"};
inline Function<void(MatMul*, bool, bool, float)> make_matmul{"_ZN11ctranslate23ops6MatMulC1Ebbf"};
inline Function<void(Rotary*, long turning, bool interleaved, bool)> make_rotary{
    "_ZN11ctranslate23ops6RotaryC1Elbb"};
inline Function<Maybe(const void* model, const std::string& name)> variable{
    "_ZNK11ctranslate26models5Model22get_variable_if_existsERKNSt7__cxx1112basic_stringIcSt11char_"
    "traitsIcESaIcEEE"};
inline Function<void(void (*)(void*), void*, unsigned threads, unsigned flags)> run_on_threads{
    "GOMP_parallel"};
inline Function<int()> thread_count{"omp_get_max_threads"};
inline Function<void(int)> set_thread_count{"omp_set_num_threads"};

// The functions that the accelerator replaces.
inline Function<void(void* worker, void* queue, int core)> start_worker{
    "_ZN11ctranslate26Worker5startERNS_8JobQueueEi"};
// `job` is a unique_ptr.
inline Function<void**(void** job, void* queue, const void* before_waiting)> take_job{
    "_ZN11ctranslate28JobQueue3getERKSt8functionIFvvEE"};
inline Function<bool(int compute_type)> packs_weights{
    "_ZN11ctranslate23cpu17pack_gemm_weightsENS_11ComputeTypeE"};
inline Function<void(Dense*, const void* model, const std::string& scope, const int* activation,
                     bool ends_layer)>
    make_dense{
        "_ZN11ctranslate26layers5DenseC1ERKNS_6models5ModelERKNSt7__cxx1112basic_stringIcSt11char_"
        "traitsIcESaIcEEEPKNS_3ops14ActivationTypeEb"};
inline Function<void(const Dense&, In input, Tensor& output, Maybe residual)> apply_dense{
    "_ZNK11ctranslate26layers5DenseclERKNS_11StorageViewERS2_PS3_"};
inline Function<void(const void* how, In table, In ids, Tensor& output)> gather{
    "_ZNK11ctranslate23ops6GatherclERKNS_11StorageViewES4_RS2_"};

inline Function<void(const Tile&, Tensor&)> tile{"_ZNK11ctranslate23ops4TileclERNS_11StorageViewE"};
inline Function<void(const MatMul&, In a, In b, Tensor& c)> matmul{
    "_ZNK11ctranslate23ops6MatMulclERKNS_11StorageViewES4_RS2_"};

inline Function<void(void* rope, Tensor& x, long offset, bool for_flash_attention)> apply_rope{
    "_ZN11ctranslate26layers16RotaryEmbeddings5applyERNS_11StorageViewElb"};

inline Function<void(const Rotary&, In x, In sines, In cosines, Tensor& y, bool transposed)> rotate{
    "_ZNK11ctranslate23ops6RotaryclERKNS_11StorageViewES4_S4_RS2_b"};
inline Function<void(void* encoder, Tensor& x, long start)> add_positions{
    "_ZN11ctranslate26layers15PositionEncoderclERNS_11StorageViewEl"};
inline Function<void(const void* sampler, In scores, Tensor& ids, Tensor& their_scores, long count)>
    sample{"_ZNK11ctranslate27SamplerclERKNS_11StorageViewERS1_S4_l"};

// One pass through a decoder's layers.
inline Function<void(void* decoder, In ids, Maybe lengths, long position, void* state,
                     Tensor* output, Tensor* weights, bool logits)>
    decode{
        "_ZN11ctranslate26layers18TransformerDecoder6decodeERKNS_11StorageViewEPS3_lRSt13unordered_"
        "mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES2_St4hashISC_ESt8equal_toISC_ESaI"
        "St4pairIKSC_S2_EEEPS2_SN_b"};

// `offset` is the position of the input's first token.
inline Function<void(const void* layer, In input, Maybe lengths, Maybe memory, Maybe memory_lengths,
                     Tensor* keys, Tensor* values, Tensor* memory_keys, Tensor* memory_values,
                     Tensor& output, Tensor* weights, const void* padder, const void* memory_padder,
                     bool normalized, Tensor* position_bias, long offset)>
    decoder_layer{
        "_ZNK11ctranslate26layers23TransformerDecoderLayerclERKNS_11StorageViewEPS3_S5_S5_"
        "PS2_S6_S6_S6_RS2_S6_PKNS_6PadderESA_bS6_l"};

// `visible` has, for each query, how many keys it sees. `window` is 0 for none.
inline Function<void(In queries, In keys, In values, Maybe visible, Maybe relative_keys,
                     Maybe asymmetric_keys, Maybe relative_values, Maybe relative_bias, long left,
                     long right, long farthest, Tensor& output, Tensor* weights, bool normalized,
                     float scale, bool decoder, bool cached, long beams, void* alibi,
                     Tensor* position_bias, bool interleaved, long window, long offset,
                     float softcap, long buckets, bool for_fused_attention)>
    attention{
        "_ZN11ctranslate26layers21dot_product_attentionERKNS_11StorageViewES3_S3_PS2_S4_S4_S4_"
        "S4_lllRS1_PS1_bfbblPNS0_5AlibiES6_bllflb"};

// A tensor of the accelerator's own, in memory from CTranslate2's allocator.
struct Owned : Tensor {
  Owned() = default;
  explicit Owned(Shape shape, int type = kFloat32) {
    this->type = type;
    resize(*this, std::move(shape));
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { release(*this); }
};

}  // namespace ct2stream::engine
