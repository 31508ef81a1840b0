#pragma once

#include <exception>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "http.hpp"
#include "stagecraft/engine/engine_loop.hpp"

namespace cli {

using json = nlohmann::ordered_json;

/// An error message may quote half of a character.
inline std::string text_of(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

struct api_error : stagecraft::error {
  api_error(int http_status, const std::string& message, std::string field = {}, const char* name = nullptr)
      : stagecraft::error(message), status(http_status), param(std::move(field)), code(name) {}

  /// A plain `error` gets `status`.
  static api_error from(const std::exception_ptr& failure, int status) {
    try {
      std::rethrow_exception(failure);
    } catch (const api_error& problem) {
      return problem;
    } catch (const stagecraft::queue_full& problem) {
      return {503, problem.what(), {}, "queue_full"};
    } catch (const stagecraft::engine_stopped& problem) {
      return {503, problem.what(), {}, "engine_stopped"};
    } catch (const stagecraft::format_too_costly& problem) {
      return {400, problem.what(), "response_format"};
    } catch (const stagecraft::error& problem) {
      return {status, problem.what()};
    } catch (const std::exception& problem) {
      return {500, problem.what()};
    }
  }

  [[nodiscard]] http_output output(std::string_view headers = {}) const {
    const json error{{"message", what()},
                     {"type", status >= 500 ? "server_error" : "invalid_request_error"},
                     {"param", param.empty() ? json() : json(param)},
                     {"code", code == nullptr ? json() : json(code)}};
    return {.bytes = text_of({{"error", error}}),
            .status = status,
            .headers = status == 401 ? "WWW-Authenticate: Bearer\r\n" : headers};
  }

  int status;
  std::string param;
  const char* code;
};

}  // namespace cli
