// The activation functions, to about six digits.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace ct2stream::KERNELS {

inline Floats sigmoid(Floats x) {
  const Floats small = power_of_two(magnitude(x) * -kLog2E);
  return (x < 0 ? small : all(1)) / (1 + small);
}

inline Floats tanh(Floats x) { return 2 * sigmoid(2 * x) - 1; }

// The normal distribution's tail is Abramowitz and Stegun's 26.2.19, which needs no exponential.
inline Floats gelu(Floats x) {
  const Floats size = magnitude(x);
  Floats power = 0.0000488906F + size * 0.0000053830F;
  constexpr float kTerms[] = {0.0000380036F, 0.0032776263F, 0.0211410061F, 0.0498673470F, 1};
  for (const float term : kTerms) power = term + size * power;
  for (int i = 0; i < 4; ++i) power *= power;
  return larger(x, Floats{}) - 0.5F * size / power;
}

// Calls `use` with the function, so that the loop over values has no branch.
template <class Use> void with_activation(Activation activation, const Use& use) {
  switch (activation) {
    case Activation::kNone:
      return use([](Floats x) { return x; });
    case Activation::kRelu:
      return use([](Floats x) { return larger(Floats{}, x); });
    case Activation::kGeluTanh:
      return use([](Floats x) { return x * sigmoid(x * (1.59576912F + 0.0713548163F * x * x)); });
    case Activation::kSwish:
      return use([](Floats x) { return x * sigmoid(x); });
    case Activation::kGelu:
      return use([](Floats x) { return gelu(x); });
    case Activation::kGeluSigmoid:
      return use([](Floats x) { return x * sigmoid(1.702F * x); });
    case Activation::kTanh:
      return use([](Floats x) { return tanh(x); });
    case Activation::kSigmoid:
      return use([](Floats x) { return sigmoid(x); });
  }
}

}  // namespace ct2stream::KERNELS
