#include "data/encoding.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <mutex>
#include <utility>

#include "core/check.h"
#include "data/byte_stream.h"
#include "data/records/record.h"
#include "kernels/cpu/team.h"
#include "kernels/threads.h"

namespace mantissa {
namespace {

constexpr size_t kBlockBytes = size_t{1} << 17;
// A round has several blocks for each thread, so that the threads finish together. Every rank receives all
// of a round's tokens, so many ranks take fewer blocks each.
constexpr int kBlocksPerThread = 8, kBlocksPerRound = 1024;

constexpr std::array kUsualRoles{"user", "assistant", "system", "developer", "tool", "ipython", "function"};

// A piece of plain text, or some records.
struct Block {
  std::string text{};
  std::vector<RawRecord> records{};
  Place place = Place::start;  // of the text
};

// Several threads may use it at once, each with its own encoder.
class BlockEncoder {
 public:
  BlockEncoder(const DataFile& file, const ReadOptions& options)
      : file_(file),
        options_(options),
        leading_(options.text.tokenizer.prompt_prefix()),
        ending_(options.text.document_end()) {}

  EncodedBlock encode(const Block& block, Encoder& encoder) {
    EncodedBlock out;
    const RawRecord* current = nullptr;
    try {
      add_text(block.text, encoder, out, block.place);
      for (const RawRecord& record : block.records) add_record(*(current = &record), encoder, out);
    } catch (const Error& error) {
      const char* unit = file_.kind == DataFile::Kind::parquet ? "row" : "line";
      return {.error = fmt::format("{}{}: {}", file_.path,
                                   current != nullptr ? fmt::format(", {} {}", unit, current->number) : "",
                                   error.what())};
    }
    if (!out.is_target.empty()) out.is_target.resize(out.ids.size(), 1);
    out.counts.tokens = std::ssize(out.ids);
    out.counts.records = std::ssize(out.records);
    return out;
  }

 private:
  void count(std::string_view text, EncodedBlock& out) const {
    out.counts.text_bytes += std::ssize(text);
    out.counts.unknown_bytes += options_.text.tokenizer.unknown_bytes(text);
  }

  void add_text(std::string_view text, Encoder& encoder, EncodedBlock& out,
                Place place = Place::start) const {
    count(text, out);
    encoder.encode(text, out.ids, place);
  }

  void add_record(const RawRecord& record, Encoder& encoder, EncodedBlock& out) {
    const Content content = content_of(fields_of(record), options_.text_field);
    if (const Chat* chat = std::get_if<Chat>(&content)) return add_chat(*chat, record.number, encoder, out);
    const auto& text = std::get<jinja::Value>(content);
    if (text.is_absent()) return void(++out.counts.null_records);
    out.ids.insert(out.ids.end(), leading_.begin(), leading_.end());
    add_text(text.string(), encoder, out);
    out.ids.insert(out.ids.end(), ending_.begin(), ending_.end());
    out.records.push_back({std::ssize(out.ids), record.number});
  }

  void add_chat(const Chat& chat, int64_t number, Encoder& encoder, EncodedBlock& out) {
    for (const jinja::Value& message : chat.messages) {
      count(jinja::to_string(message.find("content")), out);
      if (std::ranges::count(kUsualRoles, message.find("role").string()) == 0) ++out.counts.unknown_roles;
    }
    for (const auto& [ids, is_target] : chat_template().samples(chat, options_.all_are_targets, encoder)) {
      if (ids.empty()) continue;
      if (!options_.all_are_targets) {
        out.is_target.resize(out.ids.size(), 1);
        out.is_target.insert(out.is_target.end(), is_target.begin(), is_target.end());
      }
      out.ids.insert(out.ids.end(), ids.begin(), ids.end());
      const auto first_target =
          static_cast<int32_t>(std::find(is_target.begin() + 1, is_target.end(), 1) - is_target.begin());
      out.records.push_back({std::ssize(out.ids), number, first_target, 1});
      ++out.counts.chats;
    }
  }

  // It is made for the first chat, so that a template that we cannot read does not stand in a document's way.
  const ChatTemplate& chat_template() {
    const std::scoped_lock lock(mutex_);
    return chat_template_ ? *chat_template_ : chat_template_.emplace(options_.text);
  }

  const DataFile& file_;
  const ReadOptions& options_;
  const std::vector<int32_t> leading_, ending_;
  std::mutex mutex_;
  std::optional<ChatTemplate> chat_template_;
};

template <class Items>
void pack(const Items& items, std::string& bytes) {
  const size_t size = items.size() * sizeof(items[0]);
  bytes.append(reinterpret_cast<const char*>(&size), sizeof size)
      .append(reinterpret_cast<const char*>(items.data()), size);
}

template <class Items>
void unpack(std::string_view& bytes, Items& items) {
  size_t size = 0;
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&size), sizeof size));
  items.resize(size / sizeof(items[0]));
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(items.data()), size));
}

// Returns all ranks' blocks, in the order in which they were dealt.
std::vector<EncodedBlock> gathered(const std::vector<EncodedBlock>& own, const Communicator& ranks) {
  std::string bytes;
  for (const auto& [ids, is_target, records, counts, error] : own) {
    pack(ids, bytes);
    pack(is_target, bytes);
    pack(records, bytes);
    pack(std::span(&counts, 1), bytes);
    pack(error, bytes);
  }
  const std::vector<std::string> received = ranks.host_all_gather(bytes);
  std::vector<std::string_view> rests(received.begin(), received.end());
  std::vector<EncodedBlock> all;
  while (!rests[all.size() % rests.size()].empty()) {
    std::string_view& rest = rests[all.size() % rests.size()];
    EncodedBlock& block = all.emplace_back();
    std::vector<TokenCounts> counts;
    unpack(rest, block.ids);
    unpack(rest, block.is_target);
    unpack(rest, block.records);
    unpack(rest, counts);
    unpack(rest, block.error);
    block.counts = counts.at(0);
  }
  return all;
}

// Deals blocks to the ranks in turn, and encodes them a round at a time.
class Rounds {
 public:
  Rounds(const DataFile& file, const ReadOptions& options, const Communicator& ranks,
         FunctionRef<void(const EncodedBlock&)> sink)
      : blocks_(file, options),
        encoders_(thread_count(), Encoder(options.text.tokenizer)),
        ranks_(ranks),
        sink_(sink),
        round_(ranks.size() * ranks.host_max(std::clamp(kBlocksPerRound / ranks.size(), 1,
                                                        kBlocksPerThread * thread_count()))) {}

  void add(Block block) {
    if (dealt_ % ranks_.size() == ranks_.rank()) own_.push_back(std::move(block));
    if (++dealt_ == round_) finish();
  }

  void finish() {
    std::vector<EncodedBlock> encoded(own_.size());
    std::atomic<size_t> next = 0;
    cpu::parallel_for(std::ssize(own_) > 1 ? std::ssize(encoders_) : 1, [&](int64_t thread) {
      for (size_t at = 0; (at = next++) < own_.size();)
        encoded[at] = blocks_.encode(std::exchange(own_[at], {}), encoders_[thread]);
    });
    own_.clear();
    dealt_ = 0;
    if (ranks_.size() > 1) encoded = gathered(encoded, ranks_);
    for (const EncodedBlock& block : encoded) {
      if (!block.error.empty()) throw Error(block.error);
      sink_(block);
    }
  }

 private:
  BlockEncoder blocks_;
  std::vector<Encoder> encoders_;
  const Communicator& ranks_;
  FunctionRef<void(const EncodedBlock&)> sink_;
  int64_t round_, dealt_ = 0;
  std::vector<Block> own_;
};

void deal_text(const DataFile& file, const Tokenizer& tokenizer, const Progress& progress, Rounds& rounds) {
  ByteStream stream(file.path);
  std::string held;
  size_t searched = 0;
  Place place = Place::start;
  for (std::string_view piece; !(piece = stream.next()).empty();) {
    held += piece;
    if (held.size() < searched + kBlockBytes) continue;
    const size_t cut = last_clean_cut(tokenizer, held, searched);
    if (cut == 0) continue;
    rounds.add({.text = held.substr(0, cut), .place = std::exchange(place, Place::continued)});
    held.erase(0, cut);
    searched = 0;
    progress(stream.share());
  }
  rounds.add({.text = std::move(held), .place = place});
}

void deal_records(RecordReader& reader, const Progress& progress, Rounds& rounds) {
  Block block;
  size_t bytes = 0;
  for (RawRecord record; reader.next(record);) {
    bytes += sizeof record + record.json.size();
    for (const Cell& cell : record.cells) bytes += sizeof cell + cell.content.size();
    block.records.push_back(std::exchange(record, {}));
    if (bytes < kBlockBytes) continue;
    rounds.add(std::exchange(block, {}));
    bytes = 0;
    progress(reader.share());
  }
  rounds.add(std::move(block));
}

template <class Stored>
std::string stored_as(const std::vector<int32_t>& ids) {
  const std::vector<Stored> stored(ids.begin(), ids.end());
  return {reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(Stored)};
}

}  // namespace

TokenCounts& TokenCounts::operator+=(const TokenCounts& other) {
  for (int64_t TokenCounts::*count :
       {&TokenCounts::tokens, &TokenCounts::text_bytes, &TokenCounts::records, &TokenCounts::chats,
        &TokenCounts::unknown_bytes, &TokenCounts::null_records, &TokenCounts::unknown_roles})
    this->*count += other.*count;
  return *this;
}

void encode_file(const DataFile& file, const ReadOptions& options, const Communicator& ranks,
                 const Progress& progress, FunctionRef<void(const EncodedBlock&)> sink) {
  int64_t tokens = 0;
  const auto count = [&](const EncodedBlock& block) {
    tokens += block.counts.tokens;
    sink(block);
  };
  Rounds rounds(file, options, ranks, count);
  file.holds_records() ? deal_records(*open_records(file, options.text_field), progress, rounds)
                       : deal_text(file, options.text.tokenizer, progress, rounds);
  rounds.finish();
  require(tokens > 0, "{} is empty{}", file.path,
          file.holds_records() ? ": it has no record with a document or a chat" : "");
}

std::string narrowed(const std::vector<int32_t>& ids, int64_t token_bytes) {
  return (token_bytes == 1   ? stored_as<uint8_t>
          : token_bytes == 2 ? stored_as<uint16_t>
                             : stored_as<int32_t>)(ids);
}

ProgressOfFiles::ProgressOfFiles(const std::vector<DataFile>& files, Progress progress)
    : progress_(std::move(progress)) {
  for (const DataFile& file : files)
    ends_.push_back(ends_.back() + static_cast<double>(File(file.path, File::Mode::read).size()));
}

Progress ProgressOfFiles::next() {
  return [this, file = file_++](double share) {
    if (progress_) progress_(std::lerp(ends_[file], ends_[file + 1], share) / ends_.back());
  };
}

}  // namespace mantissa
