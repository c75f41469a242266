#include <csignal>
#include <future>
#include <random>

#include "tests/support/served.h"
#include "tests/support/tiny_runs.h"

namespace mantissa::test {
namespace {

constexpr const char* kChat = "/v1/chat/completions";

class Serve : public TinyRuns {
 protected:
  // An untrained byte model, whose text is full of broken UTF-8. An answer as long as its context takes
  // minutes.
  std::string bytes(const std::string& flags = "") {
    if (!exists(at("run")))
      succeed(
          "mantissa train --arch llama --layers 1 --heads 2 --width 64 --context 100 --steps 0 --batch 1 "
          "--data text.txt --out run && sed -i 's/\"max_position_embeddings\": "
          "100/\"max_position_embeddings\": 200000/' run/model/config.json");
    return fmt::format(
        "--model '{}' {}", at("run/model"),
        flags.find("--cache-tokens") == std::string::npos ? flags + " --cache-tokens 200000" : flags);
  }
  static std::string chatty() { return fmt::format("--model '{}'", fixture("records/model")); }

  static Json endless(bool streams) { return {{"prompt", "a"}, {"max_tokens", 190000}, {"stream", streams}}; }

  static std::string joined(const Json& events, const char* pointer = "/choices/0/text") {
    std::string text;
    for (const Json& event : events) text += event.value(Json::json_pointer(pointer), "");
    return text;
  }

  static testing::AssertionResult is_refusal(const HttpAnswer& answer, int status, const Words& words) {
    if (answer.status != status)
      return testing::AssertionFailure() << "status " << answer.status << ": " << answer.body;
    const Json error = answer.json().at("error");
    if (!error.contains("type") || !error.contains("param") || !error.contains("code"))
      return testing::AssertionFailure() << answer.body;
    return mentions(error.at("message"), words);
  }
};

TEST_F(Serve, AnswersAsGenerateDoes) {
  const Served served(chatty());
  const std::string generate =
      "mantissa generate --json --seed 7 --temperature 1 --tokens 12 --prompt 'The fox' " + chatty();
  const Json plain = succeed(generate).json(), chat = succeed(generate + " --chat").json();
  const Json completion = served.complete({{"model", "any"},
                                           {"prompt", "The fox"},
                                           {"max_tokens", 12},
                                           {"seed", 7},
                                           {"echo", true},
                                           {"n", 2},
                                           {"stop", nullptr}});
  EXPECT_EQ(completion["choices"][0]["text"], plain["text"]);
  EXPECT_NE(completion["choices"][1]["text"], plain["text"]);
  EXPECT_EQ(completion["usage"]["prompt_tokens"], plain["prompt_ids"].size());
  EXPECT_EQ(completion["object"], "text_completion");

  Json request =
      Json::parse(R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "The fox"}]}],
    "max_completion_tokens": 12, "seed": 7, "logprobs": true, "top_logprobs": 3})");
  const Json whole = served.complete(request, kChat);
  EXPECT_EQ(whole["choices"][0]["message"], Json({{"role", "assistant"}, {"content", chat["text"]}}));
  EXPECT_EQ(whole["choices"][0]["logprobs"]["content"].size(), chat["ids"].size());
  EXPECT_EQ(whole["choices"][0]["logprobs"]["content"][0]["top_logprobs"].size(), 3);
  request.update({{"stream", true}, {"stream_options", {{"include_usage", true}}}});
  const Json events = served.complete(request, kChat);
  EXPECT_EQ(chat["text"], joined(events, "/choices/0/delta/content"));
  EXPECT_EQ(events[0]["choices"][0]["delta"]["role"], "assistant");
  EXPECT_EQ(events.back()["choices"], Json::array());
  EXPECT_EQ(events.back()["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
  EXPECT_EQ(served.ask("/v1/models").json()["data"][0]["id"], fixture("records/model").native());
  const auto instructed_by = [&](const char* role) {
    const Json messages{{{"role", role}, {"content", "Be brief"}}, {{"role", "user"}, {"content", "a"}}};
    return served.complete({{"messages", messages}, {"max_tokens", 1}, {"seed", 1}, {"logprobs", true}},
                           kChat)["choices"];
  };
  EXPECT_EQ(instructed_by("developer"), instructed_by("system"));
  // Without a limit, a chat ends with the context.
  EXPECT_EQ(served.complete({{"messages", request["messages"]}, {"ignore_eos", true}},
                            kChat)["choices"][0]["finish_reason"],
            "length");
}

TEST_F(Serve, EchoScoresEveryPromptTokenAsEvalDoes) {
  const Served served(bytes());
  const std::string text = sample_text(41);
  write("one.txt", text);
  const double loss =
      succeed("mantissa eval --json --model run/model --data one.txt --context 40 --precision fp32")
          .json()["loss"];
  served.complete({{"prompt", text}});
  EXPECT_GE(served.complete({{"prompt", text}})["usage"]["prompt_tokens_details"]["cached_tokens"], 32);
  for (const int tokens : {0, 1}) {
    const Json choice =
        served.complete({{"prompt", Json::array({std::vector<uint8_t>(text.begin(), text.end())})},
                         {"echo", true},
                         {"logprobs", 1},
                         {"max_tokens", tokens},
                         {"temperature", 0}})["choices"][0];
    const Json& logprobs = choice["logprobs"];
    ASSERT_EQ(logprobs["token_logprobs"].size(), 41 + tokens);
    EXPECT_TRUE(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    double sum = 0;
    for (size_t at = 1; at < 41; ++at) sum += logprobs["token_logprobs"][at].get<double>();
    EXPECT_NEAR(-sum / 40, loss, 1e-5);
    EXPECT_EQ(logprobs["text_offset"].back(), 40 + tokens);
    EXPECT_TRUE(choice["text"].get<std::string>().starts_with(text));
    EXPECT_TRUE(tokens == 0 || logprobs["top_logprobs"].back().front() == logprobs["token_logprobs"].back());
  }
}

TEST_F(Serve, StreamsJoinToTheWholeTextAndHoldNoPartOfAStop) {
  const Served served(bytes("--draft lookup"));
  Json request{{"prompt", "é"}, {"max_tokens", 600}, {"seed", 3}};
  const std::string whole = served.complete(request)["choices"][0]["text"];
  EXPECT_TRUE(mentions(whole, {"\uFFFD"}));
  request["stream"] = true;
  EXPECT_EQ(joined(served.complete(request)), whole);
  // Three tokens, late in the text, and a decoy that begins like them.
  const auto is_plain = [](char byte) { return byte > ' '; };
  size_t place = 300;
  while (!std::all_of(&whole[place], &whole[place + 3], is_plain)) ++place;
  const std::string stop = whole.substr(place, 3), expected = whole.substr(0, whole.find(stop));
  request["stop"] = {stop.substr(0, 1) + "never", stop};
  const Json events = served.complete(request);
  EXPECT_EQ(joined(events), expected);
  EXPECT_EQ(events.back()["choices"][0]["finish_reason"], "stop");
  request["stream"] = false;
  EXPECT_EQ(served.complete(request)["choices"][0]["text"], expected);
}

TEST_F(Serve, BadRequestsGetAnErrorObjectAndHarmNoOther) {
  const Served served(bytes("--cache-tokens 64"));
  for (const auto& [body, word] : std::initializer_list<std::pair<std::string, const char*>>{
           {"{", "JSON"},
           {"[1]", "object"},
           {"{\"prompt\": \"\xFF\"}", "UTF-8"},
           {std::string(100, '[') + std::string(100, ']'), "limit"},
           {"{}", "prompt"},
           {R"({"prompt": [1, 256]})", "vocabulary"},
           {R"({"prompt": [-1]})", "prompt"},
           {R"({"prompt": [[]]})", "prompt"},
           {R"({"prompt": "a", "max_tokens": 64})", "KV cache"},
           {R"({"prompt": "a", "max_tokens": 1.5})", "max_tokens"},
           {R"({"prompt": "a", "max_tokens": 18446744073709551615})", "max_tokens"},
           {R"({"prompt": "a", "n": 129})", "128"},
           {R"({"prompt": "a", "temperature": -1})", "temperature"},
           {R"({"prompt": "a", "top_p": "1"})", "top_p"},
           {R"({"prompt": "a", "stop": [1]})", "stop"},
           {R"({"prompt": "a", "logprobs": 21})", "logprobs"},
           {R"({"prompt": "a", "presence_penalty": 0.5})", "presence_penalty"},
           {R"({"prompt": "a", "colour": 1})", "colour"},
           {R"({"messages": []})", "/v1/chat/completions"},
           {R"({"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 400})", "log-probabilities"},
           {"{\"prompt\": \"a\", \"" + std::string(78, 'x') + "한\": 1}", "unknown"}})
    EXPECT_TRUE(is_refusal(served.ask("/v1/completions", body), 400, {word})) << body;
  for (const auto& [body, word] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"messages": []})", "messages"},
           {R"({"messages": [{"content": "a"}]})", "role"},
           {R"({"messages": [{"role": "usr", "content": "a"}]})", "usr"},
           {R"({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})", "not text"},
           {R"({"messages": [{"role": "user", "content": "a"}], "tools": [{}]})", "tools"}})
    EXPECT_TRUE(is_refusal(served.ask(kChat, body), 400, {word})) << body;
  EXPECT_TRUE(is_refusal(served.ask("/v1/\xFF"), 404, {"route"}));
  EXPECT_TRUE(is_refusal(served.ask("/v1/completions"), 405, {"POST"}));
  EXPECT_EQ(served.complete({{"prompt", "a"},
                             {"max_tokens", 63},
                             {"frequency_penalty", 0.0},
                             {"user", "b"}})["usage"]["completion_tokens"],
            63);
}

TEST_F(Serve, HttpHasLimits) {
  const Served served(bytes("--timeout 1"));
  const auto answer_to = [&](const std::string& bytes) {
    Client client(served.port());
    client.send(bytes);
    return client.answer();
  };
  const std::string post = "POST /v1/completions HTTP/1.1\r\n";
  Client idle(served.port()), slow(served.port());
  slow.send(post + "Content-Length: 9\r\n\r\n{");
  EXPECT_TRUE(is_refusal(answer_to(post + "Content-Length: 8388609\r\n\r\n{"), 413, {"8.0 MiB"}));
  EXPECT_TRUE(
      is_refusal(answer_to(post + "Transfer-Encoding: chunked\r\n\r\n800001\r\nabc"), 413, {"8.0 MiB"}));
  EXPECT_TRUE(
      is_refusal(answer_to(post + "Long: " + std::string(20000, 'a') + "\r\n\r\n"), 431, {"16.0 KiB"}));
  EXPECT_TRUE(is_refusal(answer_to("hello there\r\n\r\n"), 400, {"HTTP"}));
  EXPECT_TRUE(is_refusal(slow.answer(), 408, {"1 s"}));
  EXPECT_EQ(idle.answer().status, 0);

  Client eager(served.port());
  eager.send(post + "Expect: 100-continue\r\nContent-Length: 15\r\n\r\n");
  EXPECT_EQ(eager.answer().status, 100);
  eager.send("{\"prompt\": \"a\"}GET /health?deep HTTP/1.1\r\n\r\n");
  EXPECT_EQ(eager.answer().json()["usage"]["completion_tokens"], 16);
  EXPECT_EQ(eager.answer().json()["status"], "ok");
  // No body comes between the two answers, so the second begins where the first one's body would.
  eager.send("HEAD /health HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\n\r\n");
  EXPECT_EQ(eager.answer().body, "HTTP/1.1 200 OK");
}

TEST_F(Serve, OnlyLoopbackGoesWithoutAKey) {
  // The check comes before anything listens.
  EXPECT_TRUE(run("mantissa serve --host 0.0.0.0 --model absent").refused({"--api-key"}));
  const Served open(bytes()), locked(bytes("--api-key sesame"));
  EXPECT_TRUE(is_refusal(open.ask("/v1/models", "", "Host: localhost.example\r\n"), 403, {"loopback"}));
  EXPECT_TRUE(
      is_refusal(open.ask("/v1/models", "", "Host: localhost\r\nOrigin: null\r\n"), 403, {"web page"}));
  for (const char* header : {"", "Authorization: Bearer sesam\r\n", "Authorization: Bearer sesamesesame\r\n",
                             "Authorization: sesame\r\n"})
    EXPECT_TRUE(is_refusal(locked.ask("/metrics", "", header), 401, {"key"})) << header;
  EXPECT_EQ(locked.ask("/v1/models", "", "Host: any.example\r\nAuthorization: bearer sesame\r\n").status,
            200);
  EXPECT_EQ(locked.ask("/health").status, 200);
  EXPECT_TRUE(
      run(fmt::format("mantissa serve --port {} {}", open.port(), bytes())).refused({"--port", "in use"}));
}

TEST_F(Serve, ADisconnectFreesItsRequestAndAFullQueueRefuses) {
  const Served served(bytes("--max-queue 1"));
  for (const bool streams : {false, true}) {
    std::optional<Client> client(served.port());
    client->ask("/v1/completions", endless(streams).dump());
    ASSERT_TRUE(served.reaches("requests_running", 1));
    EXPECT_TRUE(is_refusal(served.ask("/v1/completions", R"({"prompt": "a"})"), 429, {"queue"}));
    client.reset();
    EXPECT_TRUE(served.reaches("requests_running", 0));
    EXPECT_EQ(served.metric("blocks_free") + served.metric("blocks_cached"), served.metric("blocks"));
  }
  EXPECT_EQ(served.metric("disconnects_total"), 2);
}

TEST_F(Serve, SigtermLetsRunningRequestsFinish) {
  Served served(bytes());
  Client running(served.port()), idle(served.port());
  running.ask(
      "/v1/completions",
      R"({"prompt": "a", "max_tokens": 4000, "stream": true, "stream_options": {"include_usage": true}})");
  running.wait();
  served.signal(SIGTERM);
  EXPECT_EQ(idle.answer().status, 0);
  EXPECT_FALSE(Client(served.port()).is_connected());
  EXPECT_EQ(running.answer().events().back()["usage"]["completion_tokens"], 4000);
  EXPECT_EQ(served.status(), 0);
}

TEST_F(Serve, ManyClientsThatComeAndGoAllGetTheirOwnAnswers) {
  const Served served(bytes("--cache-tokens 256 --pass-tokens 32"));
  std::vector<Json> requests, expected;
  for (int index = 0; index < 12; ++index) {
    requests.push_back(
        {{"prompt", sample_text(5 + 7 * index)}, {"max_tokens", 60}, {"seed", index}, {"logprobs", 1}});
    expected.push_back(served.complete(requests.back())["choices"]);
  }
  std::vector<std::future<void>> clients;
  clients.reserve(16);
  for (unsigned seed = 0; seed < 16; ++seed) {
    clients.push_back(std::async(std::launch::async, [&, seed] {
      std::mt19937 random(seed);
      for (int round = 0; round < 15; ++round) {
        const size_t index = random() % requests.size();
        Client client(served.port());
        client.ask("/v1/completions", requests[index].dump());
        EXPECT_TRUE(random() % 4 == 0 || client.answer().json()["choices"] == expected[index]);
      }
    }));
  }
  for (auto& client : clients) client.get();
  EXPECT_TRUE(served.reaches("requests_finished_total", 1 + 12 + 16 * 15));
  EXPECT_GT(served.metric("preemptions_total"), 0);
  EXPECT_EQ(served.metric("blocks_free") + served.metric("blocks_cached"), 16);
}

}  // namespace
}  // namespace mantissa::test
