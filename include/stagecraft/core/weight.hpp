#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/weight_coding.hpp"

namespace stagecraft {

/// A place in a checkpoint's tree of names: `w["model.layers"][3]["mlp"]`. Nothing is read until load.
class weights {
 public:
  weights() = default;

  [[nodiscard]] weights operator[](std::string_view child) const {
    return weights(path_.empty() ? std::string(child) : path_ + "." + std::string(child));
  }
  [[nodiscard]] weights operator[](int index) const { return (*this)[std::to_string(index)]; }
  [[nodiscard]] const std::string& name() const { return path_; }

 private:
  explicit weights(std::string path) : path_(std::move(path)) {}

  std::string path_;
};

enum class weight_layout : std::uint8_t {
  vector,
  matrix,
  paired_matrix,  ///< Row `i` of each half lies beside row `i` of the other.
};

/// What is done to a tensor's rows as they are loaded, so that no kernel need know how they were stored.
struct row_arrangement {
  int skipped = 0;  ///< Leading rows that are left out.
  /// If set, the rows are `kv_heads` groups, each of some query heads, a key head and a value head. They
  /// become all queries, then all keys, then all values.
  int kv_heads = 0;
  int head_size = 0;
  bool unit_length = false;  ///< Each row is divided by its Euclidean length.

  friend bool operator==(const row_arrangement&, const row_arrangement&) = default;  // nvcc omits it.
  friend auto operator<=>(const row_arrangement&, const row_arrangement&) = default;
};

struct row_range {
  int first = 0;
  int count = 0;

  /// The part that lies in both. Its count is not positive if there is none.
  [[nodiscard]] row_range within(const row_range& other) const {
    const int from = std::max(first, other.first);
    return {from, std::min(first + count, other.first + other.count) - from};
  }

  friend bool operator==(const row_range&, const row_range&) = default;
  friend auto operator<=>(const row_range&, const row_range&) = default;
};

/// One tensor of a checkpoint, and the number of rows that it must give.
struct weight_part {
  std::string name;
  int rows = 0;
  row_arrangement arrangement = {};
  /// If set, the tensor has this many arranged rows, and the part is the `kept` ones and then zeros.
  int whole_rows = 0;
  std::vector<row_range> kept = {};

  void keep(const std::vector<row_range>& ranges, int least_rows = 0) {
    whole_rows = std::exchange(rows, 0);
    kept = ranges;
    for (const row_range& range : kept) rows += range.count;
    rows = std::max(rows, least_rows);
  }
  [[nodiscard]] int arranged_rows() const { return whole_rows > 0 ? whole_rows : rows; }

  friend auto operator<=>(const weight_part&, const weight_part&) = default;
};

/// Tensors of a checkpoint to be stacked, by rows, into one weight.
struct weight_request {
  std::vector<weight_part> parts;
  int columns = 1;
  weight_layout layout = weight_layout::vector;
  bool transposed = false;  ///< The checkpoint holds [columns, rows].
  int part_multiple = 1;    ///< Each part is padded with zeros to a multiple of this many rows.
  int whole_columns = 0;    ///< If set, the tensors have this many, and the weight starts at `first_column`.
  int first_column = 0;

  void keep_columns(const row_range& range, int whole) {
    whole_columns = whole;
    first_column = range.first;
    columns = range.count;
  }
  [[nodiscard]] int stored_columns() const { return whole_columns > 0 ? whole_columns : columns; }

  [[nodiscard]] int rows() const {
    int total = 0;
    for (const weight_part& part : parts) total += round_up(part.rows, part_multiple);
    return total;
  }

  /// The shape that a part has in the checkpoint.
  [[nodiscard]] std::vector<std::int64_t> stored_shape(const weight_part& part) const {
    const int stored = part.arrangement.skipped + part.arranged_rows();
    if (layout == weight_layout::vector) return {stored};
    return {transposed ? stored_columns() : stored, transposed ? stored : stored_columns()};
  }

  friend auto operator<=>(const weight_request&, const weight_request&) = default;
};

/// What reads a weight. The library's own kernels can read one in any format; all others get plain values.
enum class weight_use : std::uint8_t { other, lookup, product, head };

/// A loaded weight, in its back end's layout, and in its element type unless it is coded.
struct weight_view {
  void* data = nullptr;
  int rows = 0;
  int columns = 0;
  weight_layout layout = weight_layout::vector;
  weight_coding coding = {};
  /// If set, column `i` of the weight meets column `order[i]` of the input. It is a table of whole numbers.
  const float* order = nullptr;
};

/// Whole rows of a checkpoint's tensor, on their way into a weight. If `transposed`, they are its columns.
struct weight_piece {
  weight_view target;
  int first_row = 0;
  int first_column = 0;
  int lines = 0;
  int line_length = 0;
  bool transposed = false;
  element_type type = element_type::f32;
};

/// Neighbouring rows on their way into a coded weight, as many from each half if it is paired. They start a
/// tile on every back end, and all but the last band's end one. They are `coded_rows` if the coding is
/// `stored`.
struct weight_band {
  static constexpr int row_multiple = 32;

  weight_view target;
  int first_row = 0;                      ///< Within a half.
  int count = 0;                          ///< From each half.
  element_type type = element_type::f32;  ///< Of the values, if it has those.

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int halves() const {
    return target.layout == weight_layout::paired_matrix ? 2 : 1;
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int rows() const { return halves() * count; }
  /// The weight's row that one of the band's is.
  [[nodiscard]] int row_of(int own) const {
    return (own / count * (target.rows / 2)) + first_row + (own % count);
  }

  [[nodiscard]] coded_rows codes() const { return target.coding.shape(rows(), target.columns); }
  [[nodiscard]] std::size_t value_bytes() const {
    return target.coding.stored ? 0 : round_up<std::size_t>(size_of(type) * rows() * target.columns, 16);
  }
  /// What is read. A back end has room for the codes after the values.
  [[nodiscard]] std::size_t bytes() const { return target.coding.stored ? codes().bytes() : value_bytes(); }
};

}  // namespace stagecraft
