#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <utility>

#include "stagecraft/api/formats.hpp"

namespace cli {

/// Keeps the formats that were used last, with the masks that they have worked out.
class format_store {
 public:
  using format = stagecraft::format_compiler::format;
  static constexpr std::size_t most_formats = 16;

  explicit format_store(const stagecraft::language_model& llm) : compiler_(llm) {}

  format get(std::string key, const std::function<format(const stagecraft::format_compiler&)>& compile) {
    std::unique_lock lock(mutex_);
    const auto found = std::ranges::find(kept_, key, &std::pair<std::string, format>::first);
    if (found != kept_.end()) {
      kept_.splice(kept_.begin(), kept_, found);
      return found->second;
    }
    lock.unlock();
    format made = compile(compiler_);
    lock.lock();
    kept_.emplace_front(std::move(key), made);
    if (kept_.size() > most_formats) kept_.pop_back();
    return made;
  }

  format json_schema(const nlohmann::ordered_json& schema) {
    return get("schema " + schema.dump(), [&](const auto& compiler) { return compiler.json_schema(schema); });
  }

 private:
  const stagecraft::format_compiler compiler_;
  std::mutex mutex_;
  std::list<std::pair<std::string, format>> kept_;
};

}  // namespace cli
