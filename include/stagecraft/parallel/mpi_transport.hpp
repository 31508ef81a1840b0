#pragma once

// Only MPI's C interface is used, and its old C++ one would need another library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/parallel/transport.hpp"

namespace stagecraft {

/// A rank that is a process which `mpirun` started. All the ranks of `group` make theirs together.
class mpi_transport final : public transport {
 public:
  /// It starts MPI, and later ends it, unless the caller has. Then that needs `MPI_THREAD_MULTIPLE`, or
  /// `MPI_THREAD_SERIALIZED` if it makes no calls while a model is loaded.
  explicit mpi_transport(MPI_Comm group = MPI_COMM_WORLD) : traffic_(std::make_unique<traffic>()) {
    int ended = 0;
    int started = 0;
    int threads = 0;
    MPI_Finalized(&ended);
    require(ended == 0, "mpi: it has ended in this process; keep one mpi_transport for all models");
    MPI_Initialized(&started);
    owns_mpi_ = started == 0;
    check(owns_mpi_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads)
                    : MPI_Query_thread(&threads),
          "starting");
    require(threads >= MPI_THREAD_SERIALIZED, "mpi: it must be started with MPI_THREAD_SERIALIZED or more");
    check(MPI_Comm_dup(group, &group_), "copying a communicator");
    MPI_Comm_set_errhandler(group_, MPI_ERRORS_RETURN);
    MPI_Comm_rank(group_, &rank_);
    MPI_Comm_size(group_, &size_);
    traffic_->arriving.resize(size_);
  }

  /// Ending MPI waits for every rank, so after a failure it is left running, with the buffers that it holds.
  ~mpi_transport() override {
    if (is_abandoned()) {
      [[maybe_unused]] const traffic* const left = traffic_.release();
      return;
    }
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended == 0) MPI_Comm_free(&group_);
    if (ended == 0 && owns_mpi_) MPI_Finalize();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void send(int to, std::shared_ptr<const packet> bytes) override {
    const byte_run all(bytes->size());
    leaving& next = traffic_->sent.emplace_back(leaving{std::move(bytes)});
    check(MPI_Isend(next.bytes->data(), all.count, all.type, to, 0, group_, &next.request), "sending");
  }

  std::optional<packet> poll(int from) override {
    auto& [bytes, request] = traffic_->arriving[from];
    if (request == MPI_REQUEST_NULL) {
      int found = 0;
      MPI_Message message{};
      MPI_Status about{};
      check(MPI_Improbe(from, 0, group_, &found, &message, &about), "receiving");
      if (found == 0) return std::nullopt;
      MPI_Count size = 0;
      MPI_Get_elements_x(&about, MPI_BYTE, &size);
      bytes = packet(size);
      const byte_run all(bytes.size());
      check(MPI_Imrecv(bytes.data(), all.count, all.type, &message, &request), "receiving");
    }
    if (!is_done(request)) return std::nullopt;
    return std::move(bytes);
  }

  bool keep_sending() override {
    for (leaving& one : traffic_->sent) is_done(one.request);
    std::erase_if(traffic_->sent, [](const leaving& one) { return one.request == MPI_REQUEST_NULL; });
    const auto is_arriving = [](const coming& one) { return one.request != MPI_REQUEST_NULL; };
    return !traffic_->sent.empty() || std::ranges::any_of(traffic_->arriving, is_arriving);
  }

 private:
  /// Any number of bytes, as MPI's `int` can count them: from 2 GiB on, as one value made of pieces.
  struct byte_run {
    int count = 1;
    MPI_Datatype type = MPI_BYTE;

    explicit byte_run(std::size_t bytes) {
      if (std::in_range<int>(bytes)) {
        count = static_cast<int>(bytes);
        return;
      }
      constexpr std::size_t piece = std::size_t{1} << 30U;
      std::vector<int> lengths;
      std::vector<MPI_Aint> starts;
      for (std::size_t start = 0; start < bytes; start += piece) {
        lengths.push_back(static_cast<int>(std::min(piece, bytes - start)));
        starts.push_back(static_cast<MPI_Aint>(start));
      }
      check(MPI_Type_create_hindexed(static_cast<int>(lengths.size()), lengths.data(), starts.data(),
                                     MPI_BYTE, &type),
            "describing a message");
      check(MPI_Type_commit(&type), "describing a message");
    }
    byte_run(const byte_run&) = delete;
    byte_run& operator=(const byte_run&) = delete;
    /// A transfer that has started keeps its type.
    ~byte_run() {
      if (type != MPI_BYTE) MPI_Type_free(&type);
    }
  };

  struct leaving {
    std::shared_ptr<const packet> bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct coming {
    packet bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  struct traffic {
    std::vector<leaving> sent;
    std::vector<coming> arriving;  ///< From each rank.
  };

  static void check(int status, std::string_view doing) {
    if (status == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    fail("mpi: {} failed: {}", doing, std::string_view(text.data(), length));
  }

  static bool is_done(MPI_Request& request) {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "a transfer");
    return done != 0;
  }

  std::unique_ptr<traffic> traffic_;
  MPI_Comm group_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool owns_mpi_ = false;
};

}  // namespace stagecraft
