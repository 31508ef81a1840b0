#include <memory>

#include "stagecraft/api/parallel/options.hpp"
#include "stagecraft/parallel/mpi_transport.hpp"

extern "C" void stagecraft_plug_in(stagecraft::parallel_options& split) {
  split.ranks = std::make_shared<stagecraft::mpi_transport>();
}
