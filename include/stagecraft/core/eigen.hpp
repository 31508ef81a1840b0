#pragma once

// Eigen runs on the host alone. Left to itself under nvcc, it would drop its vector code, and a g++ file and
// an nvcc file would then hold different definitions of the same functions. Include it through this header.
#ifndef EIGEN_NO_CUDA
#define EIGEN_NO_CUDA
#endif

#include <Eigen/Core>
