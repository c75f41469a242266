#include "tests/support/served.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>
#include <utility>

#include "core/check.h"

namespace mantissa::test {

std::vector<Json> HttpAnswer::events() const {
  std::vector<Json> all;
  for (size_t at = 0; body.substr(at) != "data: [DONE]\n\n"; at = body.find("\n\n", at) + 2) {
    require(body.substr(at, 6) == "data: ", "this is no stream: {}", body);
    all.push_back(Json::parse(body.substr(at + 6, body.find("\n\n", at) - at - 6)));
  }
  return all;
}

Client::Client(int port) : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  const timeval patience{60, 0};
  setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  is_connected_ = connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

Client::~Client() { ::close(socket_); }

void Client::send(const std::string& bytes) const {
  ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

void Client::ask(const std::string& path, const std::string& body, const std::string& headers) const {
  send(fmt::format("{} {} HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n{}", body.empty() ? "GET" : "POST", path,
                   headers, body.size(), body));
}

bool Client::fill() {
  std::array<char, 1 << 14> piece{};
  const ssize_t count = recv(socket_, piece.data(), piece.size(), 0);
  unread_.append(piece.data(), std::max<ssize_t>(count, 0));
  return count > 0;
}

std::string Client::take(size_t bytes) {
  while (unread_.size() < bytes && fill()) {
  }
  std::string taken = unread_.substr(0, bytes);
  unread_.erase(0, bytes);
  return taken;
}

std::string Client::take_until(const std::string& end) {
  while (unread_.find(end) == std::string::npos) {
    if (!fill()) return {};
  }
  return take(unread_.find(end) + end.size());
}

HttpAnswer Client::answer() {
  HttpAnswer answer{.head = take_until("\r\n\r\n")};
  if (answer.head.empty()) return answer;
  answer.status = std::stoi(answer.head.substr(9));
  if (const size_t length = answer.head.find("Content-Length: "); length != std::string::npos) {
    answer.body = take(std::stoul(answer.head.substr(length + 16)));
    return answer;
  }
  for (bool goes_on = answer.status != 100; goes_on;) {
    const size_t size = std::stoul(take_until("\r\n"), nullptr, 16);
    answer.body += take(size + 2).substr(0, size);
    goes_on = size > 0;
  }
  return answer;
}

Served::Served(const std::string& flags)
    : output_(popen(fmt::format("echo $$; exec '{}/mantissa' serve --port 0 --device cpu --threads 1 {} 2>&1",
                                programs_folder(), flags)
                        .c_str(),
                    "re")) {  // NOLINT(cert-env33-c)
  std::string printed;
  for (std::array<char, 1024> line{}; port_ == 0 && std::fgets(line.data(), line.size(), output_) != nullptr;
       printed += line.data()) {
    const std::string text = line.data();
    if (process_ == 0) process_ = std::stoi(text);
    if (text.starts_with("serving")) port_ = std::stoi(text.substr(text.rfind(':') + 1));
  }
  require(port_ != 0, "the server did not start: {}", printed);
}

Served::~Served() {
  if (output_ == nullptr) return;
  signal(SIGKILL);
  status();
}

HttpAnswer Served::ask(const std::string& path, const std::string& body, const std::string& headers) const {
  Client client(port_);
  client.ask(path, body, headers);
  return client.answer();
}

Json Served::complete(const Json& body, const std::string& path) const {
  const HttpAnswer answer = ask(path, body.dump());
  require(answer.status == 200, "status {}: {}", answer.status, answer.body);
  return body.value("stream", false) ? Json(answer.events()) : answer.json();
}

int64_t Served::metric(const std::string& name) const {
  const std::string text = ask("/metrics").body, start = fmt::format("\nmantissa_{} ", name);
  require(text.find(start) != std::string::npos, "there is no metric {}", name);
  return std::stoll(text.substr(text.find(start) + start.size()));
}

bool Served::reaches(const std::string& name, int64_t value) const {
  for (int tries = 0; tries < 2000 && metric(name) != value; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return metric(name) == value;
}

void Served::signal(int number) const { kill(process_, number); }

int Served::status() {
  const int ended = pclose(std::exchange(output_, nullptr));
  return WIFEXITED(ended) ? WEXITSTATUS(ended) : 128 + WTERMSIG(ended);
}

}  // namespace mantissa::test
