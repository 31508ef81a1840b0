#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "stagecraft/core/require.hpp"

namespace stagecraft::test {

/// False if it does not hold within a minute.
inline bool eventually(const std::function<bool()>& holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

struct http_response {
  int status = 0;
  std::string body;
  std::vector<std::string> headers = {};

  [[nodiscard]] nlohmann::json json() const { return nlohmann::json::parse(body); }

  /// The data of each server-sent event.
  [[nodiscard]] std::vector<std::string> events() const {
    std::vector<std::string> data;
    for (std::size_t at = 0, end = 0; (end = body.find("\n\n", at)) != std::string::npos; at = end + 2)
      data.push_back(body.substr(at + 6, end - at - 6));
    return data;
  }
};

/// One connection to a port on loopback.
class http_client {
 public:
  explicit http_client(int port, int receive_bytes = 0)
      : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const timeval patience{60, 0};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    if (receive_bytes > 0) setsockopt(socket_, SOL_SOCKET, SO_RCVBUF, &receive_bytes, sizeof(receive_bytes));
    const sockaddr_in address{AF_INET, htons(static_cast<std::uint16_t>(port)), {htonl(INADDR_LOOPBACK)}, {}};
    is_connected = connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
  }
  http_client(const http_client&) = delete;
  http_client& operator=(const http_client&) = delete;
  ~http_client() { close(socket_); }

  bool is_connected;

  http_client& send(std::string_view bytes) {
    ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return *this;
  }

  http_client& get(std::string_view path, std::string_view headers = "") {
    return send(fmt::format("GET {} HTTP/1.1\r\n{}\r\n", path, headers));
  }

  http_client& post(std::string_view path, std::string_view body, std::string_view headers = "") {
    return send(
        fmt::format("POST {} HTTP/1.1\r\nContent-Length: {}\r\n{}\r\n{}", path, body.size(), headers, body));
  }

  /// Waits for the first bytes of the response.
  void await() { fill(1); }

  /// The response to a HEAD request has no body.
  http_response receive(bool has_body = true) {
    http_response response{std::stoi(line().substr(9)), ""};
    std::size_t length = 0;
    bool is_chunked = false;
    for (std::string header; !(header = line()).empty();) {
      if (header.starts_with("Content-Length: ")) length = std::stoul(header.substr(16));
      is_chunked = is_chunked || header == "Transfer-Encoding: chunked";
      response.headers.push_back(header);
    }
    if (!has_body) return response;
    response.body = take(length);
    while (is_chunked) {
      length = std::stoul(line(), nullptr, 16);
      response.body += take(length);
      is_chunked = line().empty() && length > 0;
    }
    return response;
  }

 private:
  void fill(std::size_t size) {
    for (std::array<char, 1 << 14> piece{}; input_.size() < size;) {
      const ssize_t count = recv(socket_, piece.data(), piece.size(), 0);
      require(count > 0, "the connection has ended");
      input_.append(piece.data(), count);
    }
  }

  std::string take(std::size_t size) {
    fill(size);
    std::string taken = input_.substr(0, size);
    input_.erase(0, size);
    return taken;
  }

  std::string line() {
    while (input_.find("\r\n") == std::string::npos) fill(input_.size() + 1);
    const std::string text = take(input_.find("\r\n") + 2);
    return text.substr(0, text.size() - 2);
  }

  int socket_;
  std::string input_;
};

}  // namespace stagecraft::test
