#pragma once

// The master weights and moments in a checkpoint. They are stored by their positions in the unsharded
// parameters, so that any layout can read what any other wrote. Lean state is stored decoded, which loses
// nothing.

#include "train/checkpoint/manifest.h"
#include "train/trainer.h"

namespace mantissa {

void describe_parameters(Trainer& trainer, Manifest& manifest);
// Throws, naming the first difference, unless the trainer has the manifest's parameters.
void require_same_parameters(Trainer& trainer, const Manifest& manifest,
                             const std::filesystem::path& checkpoint);

// What one rank saves. Ranks that hold the same values each save a share of them.
class RankShare {
 public:
  // Call `describe_parameters` on the manifest first. The share refers to the trainer's live state.
  RankShare(Trainer& trainer, const Manifest& manifest);

  int64_t bytes() const;
  // Copies the values to `room` on the host, which has `bytes()` bytes. Training may then go on, and any
  // thread may `write`.
  void copy_to(char* room);
  Manifest::RankFile write(const std::filesystem::path& path) const;

 private:
  Manifest::RankFile description_;
  std::vector<FlatArray> arrays_;
  std::string_view copy_;
};

// Throws if the file is damaged.
void verify_rank_file(const Manifest& manifest, const std::filesystem::path& checkpoint, int rank);
// Reads only this rank's shards. All ranks must call it.
void load_rank_files(Trainer& trainer, const Manifest& manifest, const std::filesystem::path& checkpoint);

// Each parameter's master weights by its name. They are read when they are asked for.
std::map<std::string, Initializer> stored_masters(const Manifest& manifest,
                                                  const std::filesystem::path& checkpoint);

}  // namespace mantissa
