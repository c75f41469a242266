#pragma once

#include <cstdio>

#include "core/non_copyable.h"
#include "tests/support/workspace.h"

namespace mantissa::test {

struct HttpAnswer {
  int status = 0;
  std::string head{}, body{};

  Json json() const { return Json::parse(body); }
  // The data of a stream's events, which must end in [DONE].
  std::vector<Json> events() const;
};

// A connection to a port on the loopback address.
class Client : NonCopyable {
 public:
  explicit Client(int port);
  ~Client();

  bool is_connected() const { return is_connected_; }
  void send(const std::string& bytes) const;
  // Sends a request, with a body unless that is empty.
  void ask(const std::string& path, const std::string& body = "",
           const std::string& headers = "Host: localhost\r\n") const;
  // Waits until the response has begun.
  void wait() { fill(); }
  // The status is 0 if the server closes the connection instead.
  HttpAnswer answer();

 private:
  bool fill();
  std::string take_until(const std::string& end);
  std::string take(size_t bytes);

  int socket_;
  bool is_connected_;
  std::string unread_;
};

// `mantissa serve` on a free port of the loopback address.
class Served : NonCopyable {
 public:
  explicit Served(const std::string& flags);
  ~Served();

  int port() const { return port_; }
  HttpAnswer ask(const std::string& path, const std::string& body = "",
                 const std::string& headers = "Host: localhost\r\n") const;
  // A completion that must succeed.
  Json complete(const Json& body, const std::string& path = "/v1/completions") const;
  int64_t metric(const std::string& name) const;
  // Whether the metric comes to have this value within some seconds.
  bool reaches(const std::string& name, int64_t value) const;

  void signal(int number) const;
  // Waits for the server to end, and returns its exit status.
  int status();

 private:
  std::FILE* output_;
  int process_ = 0, port_ = 0;
};

}  // namespace mantissa::test
