#pragma once

#include "stagecraft/core/require.hpp"
#include "stagecraft/dispatch/instruction_set.hpp"
#include "stagecraft/kernels/cpu/amx_integers.hpp"
#include "stagecraft/kernels/cpu/decode.hpp"
#include "stagecraft/kernels/cpu/integer_product.hpp"
#include "stagecraft/kernels/cpu/portable.hpp"
#include "stagecraft/kernels/cpu/product.hpp"
#include "stagecraft/kernels/cpu/row_routines.hpp"
#include "stagecraft/kernels/cpu/x86.hpp"

namespace stagecraft::cpu_kernels {

template <class Isa, element_type Operand>
void set_decoders(routines& all) {
  using enum level_kind;
  all.decode = {&Isa::template compiled<&decoder<Isa, byte, Operand>::decode>,
                &Isa::template compiled<&decoder<Isa, nibble, Operand>::decode>,
                &Isa::template compiled<&decoder<Isa, e4m3, Operand>::decode>,
                &Isa::template compiled<&decoder<Isa, byte_table, Operand>::decode>,
                &Isa::template compiled<&decoder<Isa, nibble_table, Operand>::decode>};
  all.multiply_decoded = &multiply<Isa, Operand>;
}

template <class Isa>
routines routines_of(element_type weights) {
  using rows = row_routines<Isa>;
  routines all{.multiply = &multiply<Isa, element_type::f32>,
               .weights = weights,
               .operand = operand_for<Isa>(weights),
               .group_rows = Isa::group_rows,
               .piece_columns = static_cast<int>(2048 / size_of(weights))};
  if (weights == element_type::bf16) all.multiply = &multiply<Isa, element_type::bf16>;
  if (weights == element_type::f16) all.multiply = &multiply<Isa, element_type::f16>;
  set_decoders<Isa, element_type::f32>(all);
  if (weights == element_type::bf16) set_decoders<Isa, operand_for<Isa>(element_type::bf16)>(all);
  if constexpr (Isa::integer_rows > 0) {
    all.integers = {&multiply_integers<Isa, 8>, &multiply_integers<Isa, 4>, Isa::integer_rows};
    all.coarsen = &Isa::template compiled<&coarsen<Isa>>;
  }
  all.widen = &Isa::template compiled<&rows::widen>;
  all.narrow = &Isa::template compiled<&rows::narrow>;
  all.round = &Isa::template compiled<&rows::round>;
  all.add = &Isa::template compiled<&rows::add>;
  all.activate = &Isa::template compiled<&rows::activate>;
  all.normalise = &Isa::template compiled<&rows::normalise>;
  all.rotate = &Isa::template compiled<&rows::rotate>;
  all.blend = &Isa::template compiled<&rows::blend>;
  all.exponentiate = &Isa::template compiled<&rows::exponentiate>;
  all.largest = &Isa::template compiled<&rows::largest>;
  all.mass = &Isa::template compiled<&rows::mass>;
  return all;
}

/// Throws unless the processor can run `set`. AMX multiplies bf16 and integers, and leaves the rest to
/// AVX-512.
inline routines choose_routines(instruction_set set, element_type weights) {
  require(can_run(set), "this processor cannot run {}; the best that it has is {}", name_of(set),
          name_of(best_instruction_set()));
#ifdef __x86_64__
  if (set == instruction_set::avx2) return routines_of<avx2>(weights);
  if (set != instruction_set::portable) {
    routines all = routines_of<avx512>(weights);
    if (set != instruction_set::amx) return all;
    all.enter = &amx::configure;
    all.leave = &amx::release;
    all.integer_tiles = amx::integer_products_on();
    if (weights == element_type::bf16) {
      all.multiply = all.multiply_decoded = &amx::multiply;
      all.decodes_and_multiplies = false;
      all.group_rows = amx::group_rows;
      all.piece_columns = 512;
    }
    return all;
  }
#endif
  return routines_of<portable>(weights);
}

}  // namespace stagecraft::cpu_kernels
