// Finding CTranslate2's functions, checking our assumptions about them, and then replacing them.
#include <cpuid.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

#include "accelerator.h"

namespace ct2stream {
namespace {

using engine::Owned, engine::Symbol, engine::Tensor;

template <class T> T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): ELF has only these
}

// CTranslate2 calls even its own functions through a table that the dynamic linker fills in. This
// finds each symbol's entry there. It returns an error message, or "" on success.
std::string find_symbols(void* extension) {
  Dl_info place;
  link_map* library = nullptr;
  const void* any = dlsym(extension, engine::resize.name);
  if (!any || !dladdr1(any, &place, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP))
    return "CTranslate2's library was not found";
  const auto entry = [&](long tag) -> uintptr_t {
    const ElfW(Dyn)* it = library->l_ld;
    while (it->d_tag != DT_NULL && it->d_tag != tag) ++it;
    return it->d_tag == tag ? it->d_un.d_val : 0;
  };
  if ((entry(DT_FLAGS) & DF_BIND_NOW) || (entry(DT_FLAGS_1) & DF_1_NOW))
    return "this build of CTranslate2 keeps its table of functions read-only";
  const auto* calls = at<const ElfW(Rela)>(entry(DT_JMPREL));
  const auto* end = at<const ElfW(Rela)>(entry(DT_JMPREL) + entry(DT_PLTRELSZ));
  const auto* symbols = at<const ElfW(Sym)>(entry(DT_SYMTAB));
  const auto* names = at<const char>(entry(DT_STRTAB));
  for (Symbol* symbol = Symbol::first; symbol; symbol = symbol->next) {
    const auto* call = std::find_if(calls, end, [&](const auto& it) {
      return std::strcmp(names + symbols[ELF64_R_SYM(it.r_info)].st_name, symbol->name) == 0;
    });
    if (call == end) return std::string("CTranslate2 does not call ") + symbol->name;
    symbol->slot = at<void*>(library->l_addr + call->r_offset);
    // Only the slot shows which OpenMP is in use: CTranslate2's, or torch's if it loaded first.
    const bool openmp = std::strncmp(symbol->name, "_Z", 2) != 0;
    symbol->address = openmp ? *symbol->slot : dlsym(extension, symbol->name);
    if (!symbol->address) return std::string("CTranslate2 does not have ") + symbol->name;
  }
  return "";
}

// Has CTranslate2 construct an object in a large buffer, in case it is bigger than we expect.
template <class T> struct Made {
  template <class Make, class... Arguments>
  explicit Made(const Make& make, const Arguments&... arguments) {
    bytes.fill(kUntouched);
    make(get(), arguments...);
  }
  T* get() { return reinterpret_cast<T*>(bytes.data()); }
  bool fits() const {
    return std::all_of(bytes.begin() + sizeof(T), bytes.end(),
                       [](int b) { return b == kUntouched; });
  }
  static constexpr uint8_t kUntouched = 0xA5;
  alignas(T) std::array<uint8_t, 1024> bytes;
};

bool layouts_hold() {
  Made<engine::Tile> tile(engine::make_tile, 2, 3);
  Made<engine::MatMul> matmul(engine::make_matmul, false, true, 0.5F);
  Made<engine::Rotary> rotary(engine::make_rotary, 6, true, false);
  Made<Tensor> tensor(engine::make_tensor, engine::Shape{2, 3}, engine::kInt32, engine::kCpu);
  Tensor& x = *tensor.get();
  // Reading the shape follows a pointer, so it comes last, after every other field has matched.
  if (!tensor.fits() || x.type != engine::kInt32 || x.device != engine::kCpu || !x.allocator ||
      !x.data || x.capacity != 6 || x.size != 6 || x.shape != engine::Shape{2, 3})
    return false;
  engine::release(x);
  x.~Tensor();
  return tile.fits() && tile.get()->axis == 2 && tile.get()->repeats == 3 && matmul.fits() &&
         !matmul.get()->transpose_a && matmul.get()->transpose_b && matmul.get()->scale == 0.5F &&
         rotary.fits() && rotary.get()->turning == 6 && rotary.get()->interleaved &&
         !rotary.get()->unused;
}

// A pseudo-random number from -1 to 1.
float noise(long index) { return static_cast<float>(std::sin(index * index)); }

// The outputs are in the hundreds, and rounding changes them by some tens at most. The weights are
// multiples of `step`, so a step of 16 puts them on 4-bit grids.
template <class T> bool linear_is_right(const Kernels& kernels, int type, long rows, float step) {
  constexpr long kOutputs = 70, kInputs = 100;
  Owned weights({kOutputs, kInputs}, type), divisors({kOutputs}), input({rows, kInputs}), output;
  const auto weight = [&](long i) { return step * std::round(100 / step * noise(i)); };
  for (long i = 0; i < weights.size; ++i) static_cast<T*>(weights.data)[i] = T(weight(i));
  for (long i = 0; i < input.size; ++i) input.floats()[i] = noise(i + 1) < 0 ? -1 : 1;
  std::fill_n(divisors.floats(), kOutputs, 1.F);
  pack(kernels, weights);
  engine::Dense dense{};
  dense.weights = &weights;
  dense.divisors = &divisors;
  apply_linear(kernels, dense, input, output, nullptr);
  for (long i = 0; i < output.size; ++i) {
    float sum = 0;
    for (long k = 0; k < kInputs; ++k)
      sum += input.floats()[i / kOutputs * kInputs + k] * weight(i % kOutputs * kInputs + k);
    if (!(std::abs(output.floats()[i] - sum) < kInputs)) return false;
  }
  return true;
}

bool attention_agrees(const Kernels& kernels, long rows) {
  constexpr int kHeads = 2, kKeys = 40, kSize = 20;
  Owned queries({1, kHeads, rows, kSize}), keys({1, kHeads, kKeys, kSize}), values(keys.shape);
  Owned visible({1, kHeads, rows}, engine::kInt32), ours, theirs;
  for (const Owned* x : {&queries, &keys, &values})
    for (long i = 0; i < x->size; ++i) x->floats()[i] = noise(i + (x == &keys ? 1 : 2));
  for (int i = 0; i < visible.size; ++i) static_cast<int32_t*>(visible.data)[i] = kKeys - i;
  attend(kernels, queries, keys, values, &visible, 0.5F, ours);
  engine::attention(queries, keys, values, &visible, nullptr, nullptr, nullptr, nullptr, 0, 0, 0,
                    theirs, nullptr, true, 0.5F, true, true, 1, nullptr, nullptr, false, 0, 0, 0, 0,
                    false);
  return ours.shape == theirs.shape &&
         std::equal(ours.floats(), ours.floats() + ours.size, theirs.floats(),
                    [](float a, float b) { return std::abs(a - b) < 1e-4F; });
}

const char* check(const Kernels& kernels) {
  if (!layouts_hold()) return "CTranslate2 lays out its objects in another way";
  for (const long rows : {1, 3, 19})
    if (!linear_is_right<int8_t>(kernels, engine::kInt8, rows, 1) ||
        !linear_is_right<int8_t>(kernels, engine::kInt8, rows, 16) ||
        !linear_is_right<float>(kernels, engine::kFloat32, rows, 1))
      return "its trial of a linear layer went wrong";
  if (!attention_agrees(kernels, 3) || !attention_agrees(kernels, kFewQueries + 1))
    return "its trial attention differs from CTranslate2's";
  return "";
}

// A model's workers are started by the thread that loads it, and they share a queue. So a worker
// finds its role by its queue. The map is never freed, because workers can outlive `exit`.
std::mutex roles_lock;
auto& roles() {
  static auto* by_queue = new std::unordered_map<void*, Role>;
  return *by_queue;
}

void start_worker(void* worker, void* queue, int core) {
  {
    const std::scoped_lock held(roles_lock);
    roles()[queue] = opening;
  }
  engine::start_worker(worker, queue, core);
}

void** take_job(void** job, void* queue, const void* before_waiting) {
  {
    const std::scoped_lock held(roles_lock);
    const auto found = roles().find(queue);
    role = found == roles().end() ? Role{} : found->second;
  }
  return engine::take_job(job, queue, before_waiting);
}

// Returns the registers of CPUID leaf 7, for features that older compilers cannot ask about.
std::array<unsigned, 4> features(unsigned part) {
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, part, &a, &b, &c, &d);
  return {a, b, c, d};
}

// Linux lets a process use AMX's registers only once it has asked.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return (features(0)[3] & (1U << 25)) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace

// Returns null unless this processor has that instruction set.
EXPORTED const Kernels* ct2stream_kernels(const char* name) {
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const auto is = [&](const char* other) { return std::strcmp(name, other) == 0; };
  if (is("avx2") && has_avx2) return &avx2::kernels;
  if (is("avx_vnni") && has_avx2 && (features(1)[0] & (1U << 4))) return &avx_vnni::kernels;
  if (is("avx512") && has_avx512) return &avx512::kernels;
  if (is("avx512_vnni") && has_vnni) return &avx512_vnni::kernels;
  if (is("amx") && has_vnni && may_use_amx()) return &amx::kernels;
  return nullptr;
}

// `extension` is a handle on CTranslate2's Python module. Returns why these kernels cannot be used,
// or "". Nothing is redirected until a set of kernels has passed. This is not thread-safe.
EXPORTED const char* ct2stream_install(void* extension, const Kernels* kernels) {
  static std::string fault;
  static bool installed = false;
  try {
    fault = installed ? "" : find_symbols(extension);
    if (fault.empty()) fault = check(*kernels);
  } catch (const std::exception& error) {
    fault = std::string("CTranslate2 refused a trial: ") + error.what();
  }
  if (fault.empty() && !std::exchange(installed, true)) {
    redirect_linear();
    redirect_attention();
    redirect_steps();
    engine::start_worker.redirect(start_worker);
    engine::take_job.redirect(take_job);
  }
  return fault.c_str();
}

// Accelerates the models that this thread loads from now on. Null kernels turn that off again.
EXPORTED void ct2stream_adopt(const Kernels* kernels, const Step* step) {
  opening = {kernels, step};
}

}  // namespace ct2stream
