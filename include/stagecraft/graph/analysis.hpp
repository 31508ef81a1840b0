#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "stagecraft/graph/outline.hpp"

/// One constexpr pass over a flattened list: it finds the first fault, gives every written value a slot of
/// its own, and finds where each slot dies.
namespace stagecraft::detail {

enum class fault_kind : std::uint8_t {
  clean,
  written_twice,
  missing,
  wrong_type,
  empty_stage,
  left_over,
  borrowed,
  undeclared
};

struct fault {
  fault_kind kind = fault_kind::clean;
  std::string_view key;
  std::string_view op;
};

struct slot_facts {
  std::string_view name;
  int type = none;
  int writer = none;    ///< Entry; `none` for an input of the whole list.
  int last_use = none;  ///< The entry after which the value is destroyed; `none` if it outlives the list.
  int readers = 0;
  bool consumed = false;
};

struct use_facts {
  int slot = none;
  int target = none;  ///< The slot that a marker moves or copies the value to.
};

struct entry_facts {
  int previous = none;  ///< The operation whose returned values arrive here; `none` for the run's input.
  int rival = none;     ///< At a `feed`, what arrives at the same place by the other way.
};

template <std::size_t Entries, std::size_t Uses>
class analysis {
 public:
  fault first_fault;
  std::array<entry_facts, Entries + 1> entries{};  ///< The last stands for the end of the list.
  std::array<use_facts, Uses> uses{};
  std::array<slot_facts, 2 * Uses> slots{};
  int slot_count = 0;
  bool is_block = false;  ///< The whole list is one block, so it has inputs and outputs.
  bool leads_with_yield = false;

  constexpr explicit analysis(const outline<Entries, Uses>& list) : list_(list) {
    is_block = is_one_block();
    for (; at_ < static_cast<int>(Entries) && ok(); ++at_) {
      entries[at_].previous = previous_;
      entries[at_].rival = previous_;
      visit(list_.entries[at_]);
    }
    entries[Entries].previous = previous_;
    for (int slot = 0; slot < slot_count; ++slot) {
      const slot_facts& facts = slots[slot];
      if (facts.readers == 0 && facts.writer != none) blame(fault_kind::left_over, facts.name, facts.writer);
    }
  }

 private:
  struct binding {
    std::string_view name;
    int slot = none;
  };

  /// The names visible in a block, repeat or choice.
  struct scope {
    int entry = none;
    int first_binding = 0;
    int first_slot = 0;      ///< A repeat or choice collects its outputs in the slots from here.
    int borrowed_below = 0;  ///< Earlier slots belong outside the nearest repeat or choice.
    int previous = none;
    bool after_yield = false;
    int arms = 0;
    bool arm_ended_in_yield = false;
    int arm_previous = none;
  };

  [[nodiscard]] constexpr bool ok() const { return first_fault.kind == fault_kind::clean; }

  constexpr void blame(fault_kind kind, std::string_view name, int entry) {
    if (ok()) first_fault = {kind, name, entry == none ? "(start)" : list_.entries[entry].name};
  }

  [[nodiscard]] constexpr bool is_one_block() const {
    int depth = 0;
    for (std::size_t i = 0; i != Entries; ++i) {
      depth += static_cast<int>(list_.entries[i].kind == entry_kind::open);
      if (depth == 0) return false;
      depth -= static_cast<int>(list_.entries[i].kind == entry_kind::close);
      if (depth == 0) return i + 1 == Entries;
    }
    return false;
  }

  constexpr int new_slot(std::string_view name, int type, int writer) {
    slots[slot_count] = {.name = name, .type = type, .writer = writer};
    return slot_count++;
  }

  [[nodiscard]] constexpr int find(std::string_view name) const {
    for (int i = scopes_[depth_].first_binding; i < binding_count_; ++i) {
      if (bindings_[i].name == name && !slots[bindings_[i].slot].consumed) return bindings_[i].slot;
    }
    return none;
  }

  constexpr void bind(std::string_view name, int slot) {
    if (find(name) != none) blame(fault_kind::written_twice, name, at_);
    bindings_[binding_count_++] = {name, slot};
  }

  /// Finds the slots of the entry's inputs. False if one is missing.
  constexpr bool look_up(const entry_outline& entry) {
    for (int use = entry.first_use; use < entry.end_use; ++use) {
      if (list_.uses[use].mode == access::write) continue;
      uses[use].slot = find(list_.uses[use].name);
      if (uses[use].slot == none) blame(fault_kind::missing, list_.uses[use].name, at_);
    }
    return ok();
  }

  constexpr void read(int slot, int type) {
    slot_facts& facts = slots[slot];
    if (facts.type == none) facts.type = type;
    if (type != none && type != facts.type) blame(fault_kind::wrong_type, facts.name, at_);
    ++facts.readers;
    facts.last_use = at_;
  }

  constexpr void transfer(int use, int target) {
    read(uses[use].slot, slots[target].type);
    slots[target].type = slots[uses[use].slot].type;
    uses[use].target = target;
  }

  constexpr void push_scope(bool borrows) {
    const int borrowed_below = borrows ? slot_count : scopes_[depth_].borrowed_below;
    scopes_[++depth_] = {at_, binding_count_, slot_count, borrowed_below, previous_, after_yield_};
  }

  constexpr void pop_scope() { binding_count_ = scopes_[depth_--].first_binding; }

  constexpr void visit(const entry_outline& entry) {
    switch (entry.kind) {
      case entry_kind::operation:
        return visit_operation(entry);
      case entry_kind::yield:
        if (after_yield_) blame(fault_kind::empty_stage, "", previous_);
        if (previous_ == none) leads_with_yield = true;
        after_yield_ = true;
        return;
      case entry_kind::open:
        return visit_open(entry);
      case entry_kind::close:
        return visit_close(entry);
      case entry_kind::begin_repeat:
      case entry_kind::begin_choose:
        return visit_begin(entry);
      case entry_kind::feed:
        return visit_feed(entry);
      case entry_kind::end:
        return visit_end(entry);
    }
  }

  constexpr void visit_operation(const entry_outline& entry) {
    if (!look_up(entry)) return;
    for (int use = entry.first_use; use < entry.end_use; ++use) {
      const use_outline& declared = list_.uses[use];
      if (declared.mode == access::write) continue;
      read(uses[use].slot, declared.type);
      if (declared.mode != access::consume) continue;
      if (uses[use].slot < scopes_[depth_].borrowed_below) blame(fault_kind::borrowed, declared.name, at_);
      slots[uses[use].slot].consumed = true;
    }
    for (int use = entry.first_use; use < entry.end_use; ++use) {
      const use_outline& declared = list_.uses[use];
      if (declared.mode != access::write) continue;
      uses[use].slot = new_slot(declared.name, declared.type, at_);
      bind(declared.name, uses[use].slot);
    }
    previous_ = at_;
    after_yield_ = false;
  }

  constexpr void visit_open(const entry_outline& entry) {
    if (is_block && at_ == 0) {
      for (int use = entry.first_use; use < entry.end_use; ++use) {
        uses[use].slot = new_slot(list_.uses[use].name, none, none);
      }
    } else if (!look_up(entry)) {
      return;
    }
    push_scope(false);
    for (int use = entry.first_use; use < entry.end_use; ++use) bind(list_.uses[use].name, uses[use].slot);
  }

  constexpr void visit_close(const entry_outline& entry) {
    if (!look_up(entry)) return;
    pop_scope();
    for (int use = entry.first_use; use < entry.end_use; ++use) {
      bind(list_.uses[use].name, uses[use].slot);
      if (is_block && depth_ == 0) {
        ++slots[uses[use].slot].readers;
        slots[uses[use].slot].last_use = none;
      }
    }
  }

  constexpr void visit_begin(const entry_outline& entry) {
    if (!look_up(entry)) return;
    const bool repeats = entry.kind == entry_kind::begin_repeat;
    push_scope(true);
    for (int i = 0; i < entry.outputs; ++i) {
      const int junction = new_slot(repeats ? list_.uses[entry.first_use + i].inner_name : "", none, none);
      if (repeats) transfer(entry.first_use + i, junction);
    }
    for (int use = entry.first_use; use < entry.end_use; ++use) {
      bind(list_.uses[use].inner_name, uses[use].target != none ? uses[use].target : uses[use].slot);
    }
    if (repeats) after_yield_ = true;
  }

  constexpr void visit_feed(const entry_outline& entry) {
    if (!look_up(entry)) return;
    scope& current = scopes_[depth_];
    const entry_outline& begin = list_.entries[current.entry];
    for (int i = 0; i < begin.outputs; ++i) transfer(entry.first_use + i, current.first_slot + i);
    binding_count_ = current.first_binding + begin.end_use - begin.first_use;
    if (begin.kind == entry_kind::begin_repeat) {
      for (int i = 0; i < begin.outputs; ++i) {
        slot_facts& source = slots[uses[begin.first_use + i].slot];
        if (source.type == none) source.type = slots[current.first_slot + i].type;
      }
      entries[at_].rival = current.previous;
      after_yield_ = true;
    } else if (current.arms++ == 0) {
      current.arm_ended_in_yield = after_yield_;
      current.arm_previous = previous_;
      after_yield_ = current.after_yield;
      previous_ = current.previous;
    } else {
      after_yield_ = after_yield_ || current.arm_ended_in_yield;
      entries[at_].rival = current.arm_previous;
    }
  }

  constexpr void visit_end(const entry_outline& entry) {
    const scope ended = scopes_[depth_];
    pop_scope();
    // What the body borrowed must last through every round, and die whichever arm ran.
    for (int slot = 0; slot < ended.first_slot; ++slot) {
      if (slots[slot].last_use > ended.entry) slots[slot].last_use = at_;
    }
    for (int use = entry.first_use; use < entry.end_use; ++use) {
      const int junction = ended.first_slot + use - entry.first_use;
      uses[use] = {junction, new_slot(list_.uses[use].name, slots[junction].type, at_)};
      bind(list_.uses[use].name, uses[use].target);
    }
  }

  outline<Entries, Uses> list_;
  std::array<binding, Uses> bindings_{};
  std::array<scope, Entries + 1> scopes_{};
  int binding_count_ = 0;
  int depth_ = 0;
  int at_ = 0;
  int previous_ = none;
  bool after_yield_ = false;
};

}  // namespace stagecraft::detail
