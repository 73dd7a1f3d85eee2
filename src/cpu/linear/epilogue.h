// Turns a linear layer's sums into results.
#pragma once

#include "core/linear/problems.h"
#include "cpu/base/nest.h"
#include "cpu/base/simd_math.h"
#include "cpu/base/widen.h"

namespace sparring::SPARRING_BACKEND::linear {

// Finishes a vector of one token's sums. With `integers`, they are the bits of int32_t.
template <class T>
void finish_vector(const Epilogue& epilogue, bool integers, Vec<T> sums, int64_t token, int64_t row) {
  if constexpr (std::is_same_v<T, float>) {
    const auto exact = reinterpret_bits<Ints<T>>(sums);
    if (epilogue.out.dtype == DType::int32) {
      const auto bias = epilogue.bias ? load_row(epilogue.bias.as<const T>(), 0, row, 0) : Vec<T>{};
      const auto z = reinterpret_bits<Ints<T>>(reinterpret_bits<Words<T>>(sums) + reinterpret_bits<Words<T>>(bias));
      if (epilogue.pre_activation) store_row(epilogue.pre_activation.as<T>(), token, row, reinterpret_bits<Vec<T>>(z));
      const Ints<T> out = epilogue.activation == Activation::relu ? at_least(z, Ints<T>{}) : z;
      return store_row(epilogue.out.as<T>(), token, row, reinterpret_bits<Vec<T>>(out));
    }
    if (integers) sums = __builtin_convertvector(exact, Vec<T>) * epilogue.x_scale.load<T>(0, 0, token);
    if (epilogue.weight_scale) sums *= load_any<T>(epilogue.weight_scale, 0, row);
  }
  if (epilogue.bias) sums += load_any<T>(epilogue.bias, 0, row);
  if (epilogue.pre_activation) store_any<T>(epilogue.pre_activation, token, row, sums);
  store_any<T>(epilogue.out, token, row, activate<VectorMath<T>>(epilogue.activation, sums));
}

// `sums` is [token, row].
template <class T>
void finish_tile(const Epilogue& epilogue, bool integers, const Matrices<const T>& sums) {
  for_each_vector<T>(sums, 0, [&](Vec<T> vector, int64_t token, int64_t row) {
    finish_vector<T>(epilogue, integers, vector, token, row);
  });
}

}  // namespace sparring::SPARRING_BACKEND::linear
