// An entry of the cache is one file: the ids, a byte for each token if some are no targets, the records'
// ends, and a trailer. Its name is a checksum of the source file and the settings, so an entry never changes.

#include "data/token_cache.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/check.h"
#include "core/checksum.h"
#include "core/host_limits.h"
#include "core/text.h"

namespace mantissa {
namespace {

using Path = std::filesystem::path;

// Raise this whenever the layout changes, or the tokens that some file gives. Older entries are then not
// found.
constexpr int64_t kCacheVersion = 2;
// Less than this is tokenised faster than a model loads, and would only clutter the cache.
constexpr int64_t kFewestBytes = 1 << 20;

struct Trailer {
  TokenCounts counts;
  int64_t token_bytes = 0, id_bound = 0, target_bytes = 0, version = kCacheVersion;

  int64_t id_bytes() const { return counts.tokens * token_bytes; }
  int64_t record_bytes() const { return counts.records * int64_t{sizeof(RecordEnd)}; }
};

template <class T>
std::string_view bytes_of(const T* items, size_t count) {
  return {reinterpret_cast<const char*>(items), count * sizeof(T)};
}

std::string entry_name(const DataFile& file, const ReadOptions& options) {
  constexpr int64_t kStretches = 16, kStretchBytes = 4096;
  const Region content = Region::of_file(file.path);
  std::error_code unknown;
  Checksum key;
  key.add(fmt::format("{} {} {} {:x} {} {} {}\n{}\n", kCacheVersion, static_cast<int>(file.kind),
                      options.all_are_targets, options.text.checksum, content.bytes,
                      content.opened_as->modified_ns, options.text_field, canonical(file.path, unknown)));
  // Samples catch most changes that keep a file's size and time.
  std::string stretch(std::min(content.bytes, kStretchBytes), '\0');
  for (int64_t index = 0; index <= kStretches; ++index) {
    content.read((content.bytes - std::ssize(stretch)) * index / kStretches, std::ssize(stretch),
                 stretch.data());
    key.add(stretch);
  }
  return fmt::format("{}-{:016x}.tokens", file.path.filename().native().substr(0, 100), key.value());
}

// Streams an entry to `append`. The later sections wait in temporary files, so memory does not grow with the
// data.
class EntryWriter {
 public:
  EntryWriter(const DataFile& file, const Tokenizer& tokenizer, std::function<void(std::string_view)> append)
      : path_(file.path), append_(std::move(append)) {
    trailer_.token_bytes = tokenizer.tables() == nullptr ? 1 : tokenizer.size() > 65536 ? 4 : 2;
  }

  void add(const EncodedBlock& block) {
    append_(narrowed(block.ids, trailer_.token_bytes));
    for (const int32_t id : block.ids) trailer_.id_bound = std::max<int64_t>(trailer_.id_bound, id + 1);
    if (!block.is_target.empty()) {
      mark_targets_up_to(trailer_.counts.tokens);
      targets_.file(path_)->append(bytes_of(block.is_target.data(), block.is_target.size()));
      trailer_.target_bytes += std::ssize(block.is_target);
    }
    std::vector<RecordEnd> records = block.records;
    for (RecordEnd& record : records) record.end += trailer_.counts.tokens;
    if (!records.empty()) records_.file(path_)->append(bytes_of(records.data(), records.size()));
    trailer_.counts += block.counts;
  }

  void finish() {
    if (trailer_.target_bytes > 0) mark_targets_up_to(trailer_.counts.tokens);
    append_section(targets_, trailer_.target_bytes);
    append_section(records_, trailer_.record_bytes());
    append_(bytes_of(&trailer_, 1));
  }

 private:
  static constexpr int64_t kAtOnce = 1 << 20;

  void mark_targets_up_to(int64_t end) {
    for (int64_t& done = trailer_.target_bytes; done < end; done = std::min(done + kAtOnce, end))
      targets_.file(path_)->append(std::string(std::min(kAtOnce, end - done), '\1'));
  }

  void append_section(Spool& section, int64_t bytes) {
    std::string piece;
    for (int64_t done = 0; done < bytes; done += std::ssize(piece)) {
      piece.resize(std::min(kAtOnce, bytes - done));
      section.file(path_)->read(done, std::ssize(piece), piece.data());
      append_(piece);
    }
  }

  Path path_;
  std::function<void(std::string_view)> append_;
  Trailer trailer_;
  Spool targets_, records_;
};

// Returns nothing if the entry is not whole.
std::optional<TokenFile> read_entry(const DataFile& file, const Region& entry, int64_t vocab) {
  const int64_t body = entry.bytes - int64_t{sizeof(Trailer)};
  if (body < 0) return {};
  Trailer trailer;
  entry.read(body, sizeof trailer, &trailer);
  const auto fits = [&](int64_t count) { return count >= 0 && count <= body; };
  if (trailer.version != kCacheVersion || !fits(trailer.counts.tokens) || !fits(trailer.counts.records) ||
      !fits(trailer.target_bytes) ||
      (trailer.token_bytes != 1 && trailer.token_bytes != 2 && trailer.token_bytes != 4) ||
      trailer.id_bytes() + trailer.target_bytes + trailer.record_bytes() != body)
    return {};
  TokenFile tokens{file, vocab, entry.part(0, trailer.id_bytes()), trailer.token_bytes, trailer.id_bound};
  if (trailer.target_bytes > 0) tokens.is_target = entry.part(trailer.id_bytes(), trailer.target_bytes);
  if (trailer.counts.records > 0)
    tokens.records = entry.part(body - trailer.record_bytes(), trailer.record_bytes());
  tokens.counts = trailer.counts;
  return tokens;
}

template <class Action>
void writing(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    fail("{}; make room in the cache, or move it with `cache_dir`", error.what());
  }
}

class Cache {
 public:
  Cache(const std::vector<DataFile>& files, const ReadOptions& options) : files_(files), options_(options) {
    int64_t bytes = 0;
    for (const DataFile& file : files) bytes += Region::of_file(file.path).bytes;
    if (options.cache.empty() || bytes < kFewestBytes) return;
    for (const DataFile& file : files) entries_.push_back(options.cache / entry_name(file, options));
  }

  std::optional<TokenFile> find(size_t file) const {
    if (entries_.empty() || !is_taken(entries_[file])) return {};
    Region entry = Region::of_file(entries_[file]);
    entry.opened_as.reset();  // another job may replace it, but only by the same bytes
    return read_entry(files_[file], entry, options_.vocab);
  }

  // The numbers of the files that have no entry.
  std::vector<size_t> missing() const {
    std::vector<size_t> numbers;
    for (size_t file = 0; file < entries_.size(); ++file) {
      if (!find(file)) numbers.push_back(file);
    }
    return numbers;
  }

  // All ranks help to tokenise the files that rank 0's cache lacks, and rank 0 writes the entries. Nothing
  // happens if the ranks see different files.
  void fill(const Communicator& ranks) {
    Checksum names;
    for (const Path& entry : entries_) names.add(entry.filename().native());
    const auto own = static_cast<int64_t>(names.value() >> 1);
    if (ranks.host_max(ranks.host_max(own) != own ? 1 : 0) > 0) return;
    std::string wanted(entries_.size(), '0');
    for (const size_t file : ranks.rank() == 0 ? missing() : std::vector<size_t>()) wanted[file] = '1';
    if (wanted.find('1') != std::string::npos && !can_write()) std::ranges::fill(wanted, '0');
    wanted = ranks.host_all_gather(wanted)[0];

    std::vector<DataFile> files;
    for (size_t file = 0; file < wanted.size(); ++file) {
      if (wanted[file] == '1') files.push_back(files_[file]);
    }
    ProgressOfFiles progress(files, options_.progress);
    for (size_t file = 0; file < wanted.size(); ++file) {
      if (wanted[file] == '1') add(file, ranks, progress.next());
    }
    if (!files.empty()) options_.note(fmt::format("later runs will find these tokens in {}", options_.cache));
  }

  std::string problem;  // why the cache cannot be written

 private:
  bool can_write() {
    try {
      make_folder(options_.cache);
      const File trial(options_.cache, File::Mode::scratch);
    } catch (const Error& error) {
      problem = error.what();
    }
    return problem.empty();
  }

  void add(size_t file, const Communicator& ranks, const Progress& progress) const {
    const Path& entry = entries_[file];
    const bool writes = ranks.rank() == 0;
    std::optional<File> lock;
    if (writes) writing([&] { lock.emplace(entry.native() + ".lock", File::Mode::append); });
    // The ranks wait for another job together, so that none of them runs into its timeout.
    File::Lock state = File::Lock::unsupported;
    for (int tries = 0; ranks.host_max(writes && (state = lock->try_lock()) == File::Lock::busy ? 1 : 0) > 0;
         ++tries) {
      if (tries == 0)
        options_.note(fmt::format("waiting for another job, which is tokenising {}", files_[file].path));
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
    if (ranks.host_max(writes && find(file) ? 1 : 0) > 0) return;
    if (state == File::Lock::taken) remove_drafts(options_.cache, entry.filename());

    std::optional<AtomicFile> draft;
    if (writes) draft.emplace(entry);
    EntryWriter writer(files_[file], options_.text.tokenizer,
                       [&](std::string_view bytes) { writing([&] { draft->append(bytes); }); });
    encode_file(files_[file], options_, ranks, progress, [&](const EncodedBlock& block) {
      if (writes) writer.add(block);
    });
    if (writes) {
      writer.finish();
      require(entry.filename() == entry_name(files_[file], options_),
              "{} changed while it was in use; start the job again", files_[file].path);
      writing([&] { draft->commit(); });
      remove_path(lock->path());  // whoever still waits for this lock finds the entry
    }
    ranks.barrier();
  }

  const std::vector<DataFile>& files_;
  const ReadOptions& options_;
  std::vector<Path> entries_;  // empty if the cache is not used
};

TokenFile spooled(const DataFile& file, const ReadOptions& options, const Progress& progress, Spool& spool) {
  const std::shared_ptr<File>& store = spool.file(file.path);
  const int64_t start = store->size();
  EntryWriter writer(file, options.text.tokenizer, [&](std::string_view bytes) { store->append(bytes); });
  encode_file(file, options, *lone_rank(), progress, [&](const EncodedBlock& block) { writer.add(block); });
  writer.finish();
  return read_entry(file, {file.path, start, store->size() - start, {}, store}, options.vocab).value();
}

}  // namespace

std::vector<TokenFile> tokenized(const std::vector<DataFile>& files, const ReadOptions& options,
                                 Spool& spool) {
  Cache cache(files, options);
  if (const Communicator* ranks = options.ranks; ranks != nullptr && ranks->size() > 1) {
    cache.fill(*ranks);
    // Where machines have caches or copies of the data of their own, each machine's ranks now fill theirs.
    if (ranks->host_max(cache.missing().empty() ? 0 : 1) > 0)
      cache.fill(*ranks->split(static_cast<int>(Checksum::of(host_name()) >> 33)));
  }
  cache.fill(*lone_rank());
  if (!cache.problem.empty())
    options.note(
        message("each run will tokenise again, unless `cache_dir` names a folder that can be written: {}",
                cache.problem));
  std::vector<TokenFile> opened;
  ProgressOfFiles progress(files, options.progress);
  for (size_t file = 0; file < files.size(); ++file) {
    const Progress own = progress.next();
    const std::optional<TokenFile> found = cache.find(file);
    opened.push_back(found ? *found : spooled(files[file], options, own, spool));
  }
  return opened;
}

}  // namespace mantissa
