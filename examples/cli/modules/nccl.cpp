#include "stagecraft/api/parallel/options.hpp"
#include "stagecraft/parallel/nccl_exchange.cuh"

extern "C" void stagecraft_plug_in(stagecraft::parallel_options& split) {
  split.gpu_exchange = stagecraft::nccl_exchange::make;
}
