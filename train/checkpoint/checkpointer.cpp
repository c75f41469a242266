#include "train/checkpoint/checkpointer.h"

#include <fmt/ranges.h>
#include <sys/mman.h>

#include <cstdio>
#include <iterator>
#include <sstream>

#include "core/check.h"
#include "core/host_limits.h"
#include "core/text.h"
#include "parallel/together.h"
#include "train/checkpoint/progress.h"
#include "train/checkpoint/rank_files.h"

namespace mantissa {

Checkpointer::Checkpointer(Trainer& trainer, std::filesystem::path run, const CheckpointOptions& options)
    : trainer_(trainer),
      ranks_(trainer.shards().mesh.world()),
      run_(std::move(run)),
      options_(options),
      settings_(with_engine_settings(options.settings, trainer.options)) {
  options.validate();
  if (options.catch_signals) signals_.emplace();
  on_first_rank(ranks_, [&] {
    if (const std::string caveat = directory_.emplace(run_).lock().caveat(); !caveat.empty()) say(caveat);
  });
  on_all_ranks(ranks_, [&] {
    require(options.every == 0 || is_taken(FolderLock::file_in(run_)),
            "rank {} does not see {}; checkpoints need an `out` that all ranks share, or else "
            "`checkpoints.every` 0",
            ranks_.rank(), run_);
  });
  may_save_ = stored_steps().empty();
}

void Checkpointer::say(const std::string& line) const {
  if (ranks_.rank() == 0) options_.on_note ? options_.on_note(line) : fmt::print(stderr, "{}\n", line);
}

std::vector<int64_t> Checkpointer::stored_steps() {
  wait();
  std::istringstream listed(
      from_first_rank(ranks_, [&] { return fmt::format("{}", fmt::join(directory_->steps(), " ")); }));
  return {std::istream_iterator<int64_t>(listed), {}};
}

int64_t Checkpointer::resume_or_start() {
  require(trainer_.steps == 0, "only an engine that has made no step can resume");
  std::vector<std::pair<int64_t, std::string>> damaged;
  for (const int64_t step : stored_steps()) {
    Manifest manifest;
    if (const std::string damage = first_error(ranks_, [&] { manifest = verified(step); }); !damage.empty()) {
      damaged.emplace_back(step, damage);
      continue;
    }
    load(manifest, options_.allow_changes);
    on_first_rank(ranks_, [&] {
      for (const auto& [newer, damage] : damaged)
        say(fmt::format("skipped a damaged checkpoint, which is now {}: {}", directory_->set_aside(newer),
                        damage));
    });
    return step;
  }
  if (!damaged.empty())
    fail("every checkpoint is damaged, and in the newest {}; remove them to start afresh", damaged[0].second);
  may_save_ = true;
  return 0;
}

void Checkpointer::go_to(int64_t step, bool allow_changes) {
  wait();
  Manifest manifest;
  on_all_ranks(ranks_, [&] { manifest = verified(step); });
  load(manifest, allow_changes);
}

// Reads the step's manifest, and throws if the checkpoint is damaged. Each rank checks some of the files.
Manifest Checkpointer::verified(int64_t step) const {
  const std::filesystem::path checkpoint = CheckpointDirectory::checkpoint_of(run_, step);
  Manifest manifest = read_manifest(checkpoint);
  if (manifest.version() > kCheckpointVersion) {
    manifest.set_steps(step);
    return manifest;
  }
  require(manifest.steps() == step, "{} holds step {}", checkpoint, manifest.steps());
  for (int file = ranks_.rank(); file < manifest.files_size(); file += ranks_.size())
    verify_rank_file(manifest, checkpoint, file);
  return manifest;
}

void Checkpointer::load(const Manifest& manifest, bool allow_changes) {
  const std::filesystem::path checkpoint = CheckpointDirectory::checkpoint_of(run_, manifest.steps());
  require_known_version(manifest, checkpoint);
  loaded_settings_ = settings_of(manifest);
  const std::vector<std::string> changes = changed_settings(loaded_settings_, settings_);
  require(changes.empty() || allow_changes,
          "{} is of another run: {}. Change that back, or go on from it with `allow_changes`", checkpoint,
          fmt::to_string(fmt::join(changes, "; ")));
  require_same_parameters(trainer_, manifest, checkpoint);
  load_rank_files(trainer_, manifest, checkpoint);
  restore_progress(trainer_, manifest);
  saved_step_ = trainer_.steps;
  may_save_ = true;
  say(fmt::format("resumed from {}", checkpoint));
  for (const std::string& change : changes) say(change);
}

bool Checkpointer::is_due(bool wants_stop) {
  const SaveRequest signal = signals_ ? SaveSignals::take() : SaveRequest::none;
  if (signal != SaveRequest::none)
    due_ = std::max(due_, signal == SaveRequest::save ? Due::on_signal : Due::to_terminate);
  if (wants_stop) due_ = std::max(due_, Due::to_stop);
  // One maximum settles both questions, since a save that is due waits for the threads anyway.
  const bool is_busy = work_.valid() && work_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  const int64_t agreed = ranks_.host_max(2 * static_cast<int64_t>(due_) + (is_busy ? 1 : 0));
  due_ = static_cast<Due>(agreed / 2);
  if (agreed == 0 && stage_ != Stage::idle) end_stage();
  return due_ != Due::no || (options_.every > 0 && trainer_.steps % options_.every == 0);
}

bool Checkpointer::save_due() {
  const Due due = std::exchange(due_, Due::no);
  due == Due::no&& options_.in_background ? begin_save(true) : save();
  const std::filesystem::path saved = CheckpointDirectory::checkpoint_of(run_, trainer_.steps);
  if (due == Due::to_terminate)
    throw Terminated(message("stopped by SIGTERM after saving {}; `resume` continues from there", saved));
  if (due == Due::on_signal) say(fmt::format("saved {} on SIGUSR1", saved));
  return due == Due::to_stop;
}

void Checkpointer::save() {
  begin_save(false);
  wait();
}

void Checkpointer::wait() {
  while (stage_ != Stage::idle) end_stage();
}

void Checkpointer::protect(int64_t step, std::string_view reason) {
  wait();
  on_first_rank(ranks_, [&] { directory_->protect(step, reason); });
}

void Checkpointer::protect_before(int64_t step, std::string_view reason) {
  wait();
  on_first_rank(ranks_, [&] { directory_->protect_before(step, reason); });
}

// The copy's memory is kept between saves, since touching fresh pages would take longer than copying.
bool Checkpointer::has_room_for_copy(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  // Leave as much again for the file system's cache and everything else.
  if (!copy_ && 2 * static_cast<double>(bytes) <= available_memory(ranks_.ranks_on_node())) {
    const int64_t room = round_up(bytes + 1, kHugePage);
    copy_.reset(static_cast<char*>(std::aligned_alloc(kHugePage, room)));
    if (copy_) madvise(copy_.get(), room, MADV_HUGEPAGE);
  }
  if (ranks_.host_max(copy_ ? 0 : 1) == 0) return true;
  say(fmt::format("saves pause the run, because the host has no room for a copy of {} for each rank",
                  describe_bytes(static_cast<double>(bytes))));
  options_.in_background = false;
  copy_.reset();
  return false;
}

void Checkpointer::begin_save(bool in_background) {
  require(may_save_, "{} holds the checkpoints of an earlier run; resume it, or choose another folder", run_);
  if (saved_step_ == trainer_.steps) return;
  wait();
  if (options_.before_save) options_.before_save();
  manifest_.Clear();
  manifest_.set_version(kCheckpointVersion);
  manifest_.set_config(config);
  store_progress(trainer_, settings_, manifest_);
  describe_parameters(trainer_, manifest_);
  RankShare share(trainer_, manifest_);
  launch_ = in_background && has_room_for_copy(share.bytes()) ? std::launch::async : std::launch::deferred;
  if (launch_ == std::launch::async) Trainer::run_on(Device::cpu, [&] { share.copy_to(copy_.get()); });
  const std::filesystem::path draft =
      CheckpointDirectory::draft_of(CheckpointDirectory::checkpoint_of(run_, trainer_.steps));
  work_ = std::async(launch_, [share = std::move(share), draft, file = rank_file(draft, ranks_.rank())] {
    make_folder(draft);
    return share.write(file).SerializeAsString();
  });
  saved_step_ = trainer_.steps;
  stage_ = Stage::writing;
  if (launch_ == std::launch::deferred) wait();
}

void Checkpointer::end_stage() {
  const Stage ending = std::exchange(stage_, Stage::idle);
  const std::filesystem::path checkpoint = CheckpointDirectory::checkpoint_of(run_, manifest_.steps());
  std::string own;
  if (const std::string problem = first_error(ranks_, [&] { own = work_.valid() ? work_.get() : ""; });
      !problem.empty()) {
    saved_step_ = -1;
    std::error_code ignored;
    if (directory_) remove_all(CheckpointDirectory::draft_of(checkpoint), ignored);
    // The collective also keeps another rank's exit from killing rank 0 before it has cleaned up.
    if (ranks_.host_max(directory_ && is_taken(checkpoint) ? 1 : 0) != 0) throw CommonError(problem);
    throw CommonError(fmt::format("the checkpoint of step {} was not saved, and earlier ones are whole: {}",
                                  manifest_.steps(), problem));
  }
  if (ending == Stage::committing) return;
  stage_ = Stage::committing;
  std::vector<std::string> files = ranks_.host_gather(own);
  if (!directory_) return;
  work_ = std::async(launch_, [this, files = std::move(files)] {
    commit(files);
    return std::string();
  });
}

void Checkpointer::commit(const std::vector<std::string>& files) {
  const int64_t step = manifest_.steps();
  const std::filesystem::path checkpoint = CheckpointDirectory::checkpoint_of(run_, step),
                              draft = CheckpointDirectory::draft_of(checkpoint);
  Manifest whole = manifest_;
  for (const std::string& file : files) {
    const File is_here(rank_file(draft, whole.files_size()), File::Mode::read);
    whole.add_files()->ParseFromString(file);
  }
  write_manifest(draft, whole);
  if (before_commit) before_commit();
  rename_durably(draft, checkpoint);
  for (const int64_t stored : directory_->steps()) {
    if (options_.keep_every > 0 && stored % options_.keep_every == 0)
      directory_->protect(stored, fmt::format("its step is a multiple of {}", options_.keep_every));
  }
  // A single skip is routine under loss scaling, but it may be the first of a row, so pruning waits for the
  // next save.
  const int64_t skips = whole.optimizer().skips_in_a_row();
  if (skips >= 2) directory_->protect_before(step - skips + 1, kRowOfSkips);
  if (skips != 1) directory_->keep_newest(options_.keep);
}

}  // namespace mantissa
