#include "stagecraft/kernels/cuda/linear.cuh"

#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

#include "support/device_array.cuh"

namespace linear_test {
}
