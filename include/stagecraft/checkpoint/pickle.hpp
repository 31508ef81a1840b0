#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// Python pickles of protocols 2 to 5, read as a description of values. A class or function stays a name, and
/// a call stays a pair of callee and arguments. Values refer to each other by index, so nothing recurses.
class pickle {
 public:
  static constexpr std::size_t max_bytes = std::size_t{1} << 24U;
  static constexpr std::size_t max_values = std::size_t{1} << 21U;

  enum class kind : std::uint8_t { other, none, integer, text, sequence, mapping, global, call, persistent };
  using index = std::uint32_t;

  struct value {
    kind type = kind::other;
    std::int64_t number = 0;   ///< An integer; a call's callee; a persistent object's id.
    std::string_view text;     ///< Text; a global's name; the bytes of a float or a very long integer.
    std::string_view module;   ///< Of a global.
    index arguments = 0;       ///< Of a call.
    std::vector<index> items;  ///< Of a sequence; keys and values by turns, for a mapping or a call's result.
  };

  /// Values view `bytes`. `origin` names them in errors.
  pickle(std::string_view bytes, std::string_view origin) : bytes_(bytes), origin_(origin) {}

  /// Reads the next pickle, and returns its outermost value.
  [[gnu::cold]] index read() {
    stack_.clear();
    marks_.clear();
    memo_.clear();
    for (char opcode = take(1)[0]; opcode != '.'; opcode = take(1)[0]) {
      if (!read_scalar(opcode)) read_structure(opcode);
    }
    return pop();
  }

  [[nodiscard]] std::size_t bytes_read() const { return at_; }

  /// All that have been read, by index.
  [[nodiscard]] const std::vector<value>& values() const { return values_; }

 private:
  void check(bool condition, const char* fault) const {
    require(condition, "{} is not a pickle that torch.save wrote: {} before byte {}", origin_, fault, at_);
  }

  std::string_view take(std::uint64_t count) {
    require(at_ + count <= max_bytes, "{} is damaged, or its pickle passes the limit of {} bytes", origin_,
            max_bytes);
    require(count <= bytes_.size() - at_, "{} is cut short inside its pickle", origin_);
    at_ += count;
    return bytes_.substr(at_ - count, count);
  }

  std::uint32_t take_unsigned(std::size_t size) {
    std::uint32_t number = 0;
    std::memcpy(&number, take(size).data(), size);
    return number;
  }

  std::string_view take_line() {
    const std::size_t end = bytes_.find('\n', at_);
    const std::string_view line = take((end == std::string_view::npos ? bytes_.size() : end) - at_);
    take(1);
    return line;
  }

  value& push(kind type) {
    require(values_.size() < max_values, "{} has a pickle of more than {} values", origin_, max_values);
    stack_.push_back(static_cast<index>(values_.size()));
    values_.emplace_back().type = type;
    return values_.back();
  }

  /// Two's complement, low byte first.
  void push_integer(std::string_view digits) {
    value& result = push(digits.size() <= sizeof(std::int64_t) ? kind::integer : kind::other);
    result.text = digits;
    if (result.type != kind::integer || digits.empty()) return;
    result.number = static_cast<signed char>(digits.back()) < 0 ? -1 : 0;
    std::memcpy(&result.number, digits.data(), digits.size());
  }

  /// Where the last `count` values start on the stack.
  [[nodiscard]] std::size_t last(std::size_t count) const {
    check(stack_.size() - (marks_.empty() ? 0 : marks_.back()) >= count, "too few values");
    return stack_.size() - count;
  }

  index pop() {
    const index top = stack_[last(1)];
    stack_.pop_back();
    return top;
  }

  std::size_t pop_mark() {
    check(!marks_.empty(), "no mark");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  std::vector<index> pop_from(std::size_t place) {
    std::vector<index> items(stack_.begin() + static_cast<std::ptrdiff_t>(place), stack_.end());
    stack_.resize(place);
    return items;
  }

  void push_sequence(std::size_t from) {
    std::vector<index> items = pop_from(from);
    push(kind::sequence).items.swap(items);
  }

  void extend(std::size_t from, bool with_pairs) {
    const std::vector<index> items = pop_from(from);
    value& target = values_[stack_[last(1)]];
    check(with_pairs ? (target.type == kind::mapping || target.type == kind::call) && items.size() % 2 == 0
                     : target.type == kind::sequence,
          "items for a value that cannot take them");
    for (const index item : items) target.items.push_back(item);
  }

  void remember(std::size_t slot) {
    check(slot < max_values, "too many memos");
    if (slot >= memo_.size()) memo_.resize(slot + 1, max_values);
    memo_[slot] = stack_[last(1)];
  }

  void recall(std::size_t slot) {
    check(slot < memo_.size() && memo_[slot] != max_values, "an unknown memo");
    stack_.push_back(memo_[slot]);
  }

  void push_global(std::string_view module, std::string_view name) {
    value& global = push(kind::global);
    global.module = module;
    global.text = name;
  }

  /// False if the opcode is not one that pushes a value without parts. The names are those of `pickletools`.
  [[gnu::cold]] bool read_scalar(char opcode) {
    switch (opcode) {
      case 'N':  // NONE
        push(kind::none);
        break;
      case '\x88':  // NEWTRUE
      case '\x89':  // NEWFALSE
        push(kind::integer).number = opcode == '\x88' ? 1 : 0;
        break;
      case 'K':  // BININT1
      case 'M':  // BININT2
        push(kind::integer).number = take_unsigned(opcode == 'K' ? 1 : 2);
        break;
      case 'J':     // BININT
      case '\x8A':  // LONG1
        push_integer(take(opcode == 'J' ? 4 : take_unsigned(1)));
        break;
      case 'G':  // BINFLOAT
        push(kind::other).text = take(8);
        break;
      case 'U':     // SHORT_BINSTRING
      case '\x8C':  // SHORT_BINUNICODE
        push(kind::text).text = take(take_unsigned(1));
        break;
      case 'T':  // BINSTRING
      case 'X':  // BINUNICODE
        push(kind::text).text = take(take_unsigned(4));
        break;
      case 'c': {  // GLOBAL
        const std::string_view module = take_line();
        push_global(module, take_line());
        break;
      }
      default:
        return false;
    }
    return true;
  }

  [[gnu::cold]] void read_structure(char opcode) {
    switch (opcode) {
      case '\x80':  // PROTO
      case '\x95':  // FRAME
        take(opcode == '\x80' ? 1 : 8);
        break;
      case '(':  // MARK
        marks_.push_back(static_cast<index>(stack_.size()));
        break;
      case '}':  // EMPTY_DICT
        push(kind::mapping);
        break;
      case ']':  // EMPTY_LIST
      case ')':  // EMPTY_TUPLE
        push(kind::sequence);
        break;
      case '\x85':  // TUPLE1
      case '\x86':  // TUPLE2
      case '\x87':  // TUPLE3
        return push_sequence(last(opcode - '\x84'));
      case 't':  // TUPLE
        return push_sequence(pop_mark());
      case 'a':  // APPEND
        return extend(last(1), false);
      case 's':  // SETITEM
        return extend(last(2), true);
      case 'e':  // APPENDS
      case 'u':  // SETITEMS
        return extend(pop_mark(), opcode == 'u');
      case 'q':  // BINPUT
      case 'r':  // LONG_BINPUT
        return remember(take_unsigned(opcode == 'q' ? 1 : 4));
      case '\x94':  // MEMOIZE
        return remember(memo_.size());
      case 'h':  // BINGET
      case 'j':  // LONG_BINGET
        return recall(take_unsigned(opcode == 'h' ? 1 : 4));
      case '\x93': {  // STACK_GLOBAL
        const index name = pop();
        return push_global(values_[pop()].text, values_[name].text);
      }
      case 'R':       // REDUCE
      case '\x81': {  // NEWOBJ
        const index arguments = pop();
        const index callee = pop();
        push(kind::call).number = callee;
        values_.back().arguments = arguments;
        break;
      }
      case 'Q': {  // BINPERSID
        const index id = pop();
        push(kind::persistent).number = id;
        break;
      }
      case 'b':  // BUILD, with which a state dict gets its `_metadata`.
        pop();
        break;
      default:
        fail("{} is not a pickle that torch.save wrote: byte {} is the opcode 0x{:02X}", origin_, at_ - 1,
             static_cast<unsigned char>(opcode));
    }
  }

  std::string_view bytes_;
  std::string_view origin_;
  std::size_t at_ = 0;
  std::vector<value> values_;
  std::vector<index> stack_;
  std::vector<index> marks_;  // Heights of the stack.
  std::vector<index> memo_;   // `max_values` in an unused slot.
};

}  // namespace stagecraft::detail
