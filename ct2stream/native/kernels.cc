// Compiled once for each instruction set, with KERNELS as its name.
#include "kernels.h"

#include "attention_kernels.h"
#include "linear_kernels.h"
#include "paged_kernels.h"

namespace ct2stream::KERNELS {

const Kernels kernels = {
    {pack<int8_t>, scratch_bytes<int8_t>, prepare_int8, multiply_panel<int8_t>},
    {pack<float>, scratch_bytes<float>, prepare_floats, multiply_panel<float>},
    pack_nibbles,
    {put_in_page<Half>, attend_to_pages<Half>},
    {put_in_page<float>, attend_to_pages<float>},
    multiply_transposed,
    multiply,
    attend_few,
    attend_many,
    kManyQueries};

}  // namespace ct2stream::KERNELS
