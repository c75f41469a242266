#include "server/server.h"

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <regex>

#include "core/check.h"
#include "core/text.h"
#include "server/metrics.h"
#include "server/reply.h"

namespace mantissa::server {
namespace {

// Takes the same time wherever the two differ.
bool is_same_secret(std::string_view given, std::string_view secret) {
  volatile size_t difference = given.size() ^ secret.size();
  for (size_t at = 0; at < given.size(); ++at)
    difference = difference | static_cast<uint8_t>(given[at] ^ secret[at % secret.size()]);
  return difference == 0;
}

// A web page can make its own name point here, but cannot send another name as the Host.
bool names_loopback(const std::string& host) {
  static const std::regex kLoopback(R"((localhost|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?)", std::regex::icase);
  return host.empty() || (host.size() < 32 && std::regex_match(host, kLoopback));
}

class Service final : public HttpHandler {
 public:
  Service(InferenceEngine& engine, const ServedModel& model, const ServerOptions& options)
      : engine_(engine), model_(model), options_(options) {
    metrics_.engine = engine.stats();
  }

  std::optional<HttpResponse> screen(const HttpRequest& head) override {
    if (options_.api_key.empty()) {
      if (names_loopback(head.host) && head.origin.empty()) return {};
      return refusal(403, message("without `api_key`, the server takes only requests for a loopback host, "
                                  "and none from a web page"));
    }
    const std::string_view key = lower_case(head.authorization.substr(0, 7)) == "bearer "
                                     ? std::string_view(head.authorization).substr(7)
                                     : "";
    if (head.path == "/health" || is_same_secret(key, options_.api_key)) return {};
    return refusal(401, "the API key is wrong or missing; send it as Authorization: Bearer KEY");
  }

  HttpResponse refusal(int status, const std::string& text) override { return refusal(status, text, ""); }

  std::function<void()> handle(const HttpRequest& request,
                               const std::shared_ptr<Responder>& responder) override {
    const bool is_chat = request.path == "/v1/chat/completions",
               generates = is_chat || request.path == "/v1/completions";
    try {
      if (generates && request.method == "POST")
        return start(read_call(request.body, is_chat, model_), responder);
      const std::optional<HttpResponse> page = generates ? std::nullopt : page_at(request.path);
      if (page && (request.method == "GET" || request.method == "HEAD")) {
        responder->respond(*page);
      } else {
        responder->respond(page || generates
                               ? refusal(405, fmt::format("this route takes {}", generates ? "POST" : "GET"))
                               : refusal(404, fmt::format("there is no route {:.200}; the API is under /v1",
                                                          to_text(request.path))));
      }
    } catch (const BadRequest& error) {
      responder->respond(refusal(400, error.what(), error.param));
    } catch (const Error& error) {
      responder->respond(refusal(400, error.what()));
    } catch (const std::exception& error) {
      responder->respond(refusal(500, error.what()));
    }
    return {};
  }

  // Runs the engine until `stop`. If it fails, every reply gets the error.
  void work() {
    try {
      for (bool is_busy = false; take_orders(is_busy);) is_busy = engine_.step();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex_);
      failure_ = error.what();
      for (const auto& [number, job] : jobs_) job.reply->fail(failure_);
      throw;
    }
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
    has_orders_.notify_one();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Job {
    std::shared_ptr<Reply> reply;
    std::vector<InferenceRequest> requests;  // until they are submitted
    size_t unfinished;
    std::vector<int64_t> numbers{};
    Clock::time_point arrival = Clock::now();
    bool has_token = false;
  };

  HttpResponse refusal(int status, const std::string& text, const std::string& param) {
    const std::scoped_lock lock(mutex_);
    ++metrics_.refused[status];
    return {status, to_text(error_object(status, text, param))};
  }

  std::optional<HttpResponse> page_at(const std::string& path) {
    const Json card{{"id", model_.name},
                    {"object", "model"},
                    {"created", started_},
                    {"owned_by", "mantissa"},
                    {"max_model_len", model_.context}};
    if (path == "/health") return HttpResponse{.body = R"({"status":"ok"})"};
    if (path == "/v1/models")
      return HttpResponse{.body = to_text({{"object", "list"}, {"data", Json::array({card})}})};
    if (path.starts_with("/v1/models/")) return HttpResponse{.body = to_text(card)};
    if (path != "/metrics") return {};
    const std::scoped_lock lock(mutex_);
    return HttpResponse{.body = metrics_.text(), .content_type = "text/plain; version=0.0.4; charset=utf-8"};
  }

  std::function<void()> start(Call call, const std::shared_ptr<Responder>& responder) {
    for (const Call::Prompt& prompt : call.prompts) engine_.check({.prompt = prompt.tokens, .tokens = 0});
    const auto reply = std::make_shared<Reply>(std::move(call), model_, responder);
    std::vector<InferenceRequest> requests = reply->requests();
    for (const InferenceRequest& request : requests) engine_.check(request);
    const size_t count = requests.size();
    require(std::cmp_less_equal(count, options_.max_queue),
            "the request has {} choices, but `max_queue` is {}", count, options_.max_queue);
    std::unique_lock lock(mutex_);
    if (!failure_.empty() || std::cmp_greater(queued_ + count, options_.max_queue)) {
      const std::string failure = failure_;
      lock.unlock();
      responder->respond(failure.empty() ? refusal(429, "the queue is full; try again later")
                                         : refusal(500, failure));
      return {};
    }
    queued_ += count;
    jobs_.emplace(++last_job_, Job{reply, std::move(requests), count});
    arrived_.push_back(last_job_);
    has_orders_.notify_one();
    return [this, job = last_job_] {
      const std::scoped_lock own(mutex_);
      left_.push_back(job);
      has_orders_.notify_one();
    };
  }

  // Passes on what the HTTP thread has asked for, and waits for that if the engine is idle.
  bool take_orders(bool is_busy) {
    std::unique_lock lock(mutex_);
    metrics_.engine = engine_.stats();
    has_orders_.wait(lock, [&] { return is_busy || is_stopping_ || !arrived_.empty() || !left_.empty(); });
    for (const int64_t number : std::exchange(arrived_, {})) {
      Job& job = jobs_.at(number);
      for (InferenceRequest& request : std::exchange(job.requests, {}))
        job.numbers.push_back(engine_.submit(watched(std::move(request), number, job)));
    }
    for (const int64_t number : std::exchange(left_, {})) {
      const auto job = jobs_.find(number);
      if (job == jobs_.end()) continue;
      ++metrics_.disconnects;
      for (const int64_t request : job->second.numbers) engine_.cancel(request);
    }
    return !is_stopping_;
  }

  // Adds the bookkeeping to a request's callbacks. It comes first, so that a client's next request sees its
  // effect.
  InferenceRequest watched(InferenceRequest request, int64_t number, Job& job) {
    const auto seconds = [&job] { return std::chrono::duration<double>(Clock::now() - job.arrival).count(); };
    request.on_token = [this, &job, seconds, own = std::move(request.on_token)](const ScoredToken& token) {
      if (!std::exchange(job.has_token, true)) {
        const std::scoped_lock lock(mutex_);
        metrics_.first_token_seconds.add(seconds());
      }
      return own(token);
    };
    request.on_finish = [this, &job, number, seconds,
                         own = std::move(request.on_finish)](const InferenceResult& completion) {
      {
        const std::scoped_lock lock(mutex_);
        metrics_.engine = engine_.stats();
        --queued_;
        if (--job.unfinished == 0) metrics_.request_seconds.add(seconds());
      }
      own(completion);
      const std::scoped_lock lock(mutex_);
      if (job.unfinished == 0) jobs_.erase(number);
    };
    return request;
  }

  InferenceEngine& engine_;
  const ServedModel& model_;
  const ServerOptions& options_;
  const int64_t started_ = std::time(nullptr);

  std::mutex mutex_;  // for all below
  std::condition_variable has_orders_;
  std::map<int64_t, Job> jobs_;
  std::vector<int64_t> arrived_, left_;
  int64_t last_job_ = 0;
  size_t queued_ = 0;
  bool is_stopping_ = false;
  std::string failure_;
  Metrics metrics_;
};

}  // namespace

void serve(HttpServer& http, InferenceEngine& engine, const ServedModel& model, const ServerOptions& options,
           const std::function<void()>& on_ready) {
  Service service(engine, model, options);
  std::future<void> answering = std::async(std::launch::async, [&] {
    const std::shared_ptr<void> leave(nullptr, [&](void* /*none*/) { service.stop(); });
    http.run(service, on_ready);
  });
  try {
    service.work();
  } catch (...) {
    http.drain();
    throw;
  }
  answering.get();
}

}  // namespace mantissa::server
