#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstddef>
#include <functional>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <utility>

#include "stagecraft/checkpoint/file_descriptor.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::test {

struct server_request {
  std::string method;
  std::string target;
  std::map<std::string, std::string> headers;
};

struct server_reply {
  int status = 200;
  std::map<std::string, std::string> headers = {};  ///< Content-Length is added unless it is here.
  std::string body = {};
  std::size_t cut_after_bytes = std::string::npos;  ///< The connection closes after this much of the body.
  bool hangs = false;                               ///< Sends nothing until the client gives up.
};

/// Serves HTTP on a free loopback port, one connection at a time and one request on each.
class http_server {
 public:
  explicit http_server(std::function<server_reply(const server_request&)> answer)
      : answer_(std::move(answer)) {
    sockaddr_in address = {};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    require(::bind(listener_.get(), generic, size) == 0 && ::listen(listener_.get(), 16) == 0 &&
                ::getsockname(listener_.get(), generic, &size) == 0,
            "cannot listen on the loopback interface");
    url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::jthread([this] { serve(); });
  }
  ~http_server() { ::shutdown(listener_.get(), SHUT_RDWR); }

  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  static server_request receive(int connection) {
    std::string text;
    char byte = 0;
    while (!text.ends_with("\r\n\r\n") && ::recv(connection, &byte, 1, 0) == 1) text += byte;
    std::istringstream lines(text);
    server_request request;
    std::string line;
    std::getline(lines >> request.method >> request.target, line);
    while (std::getline(lines, line) && line != "\r") {
      const std::size_t colon = line.find(": ");
      request.headers[line.substr(0, colon)] = line.substr(colon + 2, line.size() - colon - 3);
    }
    return request;
  }

  void serve() {
    while (true) {
      const detail::file_descriptor connection(::accept(listener_.get(), nullptr, nullptr));
      if (!connection.is_open()) return;
      const server_request request = receive(connection.get());
      server_reply reply = answer_(request);
      if (reply.hangs) {
        receive(connection.get());
        continue;
      }
      reply.headers.emplace("Content-Length", std::to_string(reply.body.size()));
      std::string text = fmt::format("HTTP/1.1 {} -\r\nConnection: close\r\n", reply.status);
      for (const auto& [name, value] : reply.headers) text += fmt::format("{}: {}\r\n", name, value);
      text += "\r\n";
      if (request.method != "HEAD") text += reply.body.substr(0, reply.cut_after_bytes);
      ::send(connection.get(), text.data(), text.size(), MSG_NOSIGNAL);
    }
  }

  std::function<server_reply(const server_request&)> answer_;
  detail::file_descriptor listener_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::string url_;
  std::jthread thread_;
};

}  // namespace stagecraft::test
