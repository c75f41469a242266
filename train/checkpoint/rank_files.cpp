#include "train/checkpoint/rank_files.h"

#include <fmt/ranges.h>

#include <cstring>
#include <map>

#include "core/check.h"
#include "core/checksum.h"
#include "core/device_runtime.h"
#include "core/files.h"
#include "core/host_device.h"
#include "core/philox.h"
#include "kernels/cpu/team.h"

namespace mantissa {
namespace {

// A chunk is small enough to stay in the CPU's cache between its checksum and its write.
constexpr int64_t kChunkElements = int64_t{1} << 18;
constexpr int64_t kElementBytes = sizeof(float);

// This rank's elements of a parameter's master weights, and then of each of its state arrays.
std::vector<FlatArray> arrays_of(Trainer& trainer, const FlatUnit& unit, const FlatUnit::Segment& segment) {
  std::vector arrays{unit.masters_of(segment)};
  for (const StateArray& state : trainer.state_of(*segment.parameter)) arrays.push_back(state.array);
  return arrays;
}

// Calls `use` with the array's values in order, at most `chunk` at a time, so that lean state never exists
// whole.
void for_chunks(const FlatArray& array, int64_t chunk, FunctionRef<void(const Tensor&)> use) {
  for (int64_t first = 0; first < array.elements(); first += chunk)
    use(array.slice(first, std::min(chunk, array.elements() - first)).values());
}

std::map<std::string, int> parameter_indices(const Manifest& manifest) {
  std::map<std::string, int> indices;
  for (int index = 0; index < manifest.parameters_size(); ++index)
    indices[manifest.parameters(index).name()] = index;
  return indices;
}

FlatUnit::Overlap share_to_write(const FlatUnit& unit, const FlatUnit::Segment& segment) {
  if (unit.holders.is_later_twin) return {};
  const FlatUnit::Overlap held = unit.overlap(segment);
  const int64_t each =
      std::max<int64_t>(round_up(ceil_div(held.count, unit.copies()), kernels::LeanArray::kGroup),
                        4096);  // many tiny pieces would swell the manifest
  const int64_t first = std::min(each * unit.copy(), held.count);
  return {held.in_segment + first, held.in_slice + first, std::min(each, held.count - first)};
}

struct StoredPiece {
  Manifest::Piece piece;
  int rank;
  int64_t offset;  // in the file, in elements
};

// An `Initializer` that reads one of a parameter's arrays, its master weights or a moment, from the rank
// files.
struct StoredArray {
  void operator()(const Tensor& out, const Noise& place) const {
    for (const auto& [piece, rank, offset] : pieces) {
      const Part part = part_of(piece);
      const int64_t first = std::max(piece.first(), part.local_before(place.first));
      const int64_t end =
          std::min(piece.first() + piece.count(), part.local_before(place.first + out.elements()));
      if (first >= end) continue;
      const File file(rank_file(checkpoint, rank), File::Mode::read);
      const int64_t start = offset + array * piece.count() - piece.first();
      part.for_each_run(first, end - first, [&](int64_t local, int64_t whole, int64_t count) {
        file.read((start + local) * kElementBytes, count * kElementBytes,
                  out.slice(whole - place.first, count).data());
      });
    }
  }

  std::filesystem::path checkpoint;
  std::vector<StoredPiece> pieces;
  int64_t array;
};

std::vector<std::vector<StoredPiece>> pieces_by_parameter(const Manifest& manifest) {
  std::vector<std::vector<StoredPiece>> pieces(manifest.parameters_size());
  for (int rank = 0; rank < manifest.files_size(); ++rank) {
    for (int64_t offset = 0; const Manifest::Piece& piece : manifest.files(rank).pieces()) {
      pieces[piece.parameter()].push_back({piece, rank, offset});
      offset += stored_elements(manifest, piece);
    }
  }
  return pieces;
}

}  // namespace

void describe_parameters(Trainer& trainer, Manifest& manifest) {
  for (const Parameter* parameter : trainer.trained_parameters()) {
    Manifest::Parameter& stored = *manifest.add_parameters();
    stored.set_name(parameter->name());
    stored.mutable_shape()->Add(parameter->shape().begin(), parameter->shape().end());
    for (const std::string& name : trainer.state_names(*parameter)) stored.add_state(name);
  }
}

void require_same_parameters(Trainer& trainer, const Manifest& manifest,
                             const std::filesystem::path& checkpoint) {
  std::map<std::string, int> unmatched = parameter_indices(manifest);
  for (const Parameter* parameter : trainer.trained_parameters()) {
    const Parameter& own = *parameter;
    require(unmatched.contains(own.name()), "{} is of another model: it lacks {}", checkpoint, own.name());
    const Manifest::Parameter& stored = manifest.parameters(unmatched.extract(own.name()).mapped());
    const Shape shape(std::span(stored.shape().data(), stored.shape().size()));
    require(shape == own.shape(), "{} is of another model: its {} has the shape {}, not {}", checkpoint,
            own.name(), shape, own.shape());
    // OsciReset's arrays may come and go with the precision.
    std::vector<std::string> state;
    std::ranges::copy_if(stored.state(), std::back_inserter(state), [](const std::string& name) {
      return std::ranges::count(GridSettling::kStateNames, name) == 0;
    });
    const std::vector<std::string> wanted = Optimizer::state_names(own, trainer.options.optimizer);
    require(state == wanted,
            "{} is of another `optimizer`: its {} has the state {}, not {}. To change the optimiser, start "
            "a new run with that checkpoint as `init`",
            checkpoint, own.name(), state, wanted);
  }
  if (!unmatched.empty())
    fail("{} is of another model: it also has {}", checkpoint, unmatched.begin()->first);
}

RankShare::RankShare(Trainer& trainer, const Manifest& manifest) {
  const ModelShards& shards = trainer.shards();
  const std::map<std::string, int> indices = parameter_indices(manifest);
  for (size_t unit = 0; unit < shards.units.size(); ++unit) {
    for (const FlatUnit::Segment& segment : shards.units[unit].segments) {
      const FlatUnit::Overlap share = share_to_write(shards.units[unit], segment);
      if (share.count == 0) continue;
      Manifest::Piece& piece = *description_.add_pieces();
      piece.set_parameter(indices.at(segment.parameter->name()));
      piece.set_period(segment.part.period);
      for (const auto [first, count] : segment.part.spans) {
        piece.add_span_firsts(first);
        piece.add_span_counts(count);
      }
      piece.set_first(share.in_segment);
      piece.set_count(share.count);
      const int64_t first = share.in_segment - shards.units[unit].overlap(segment).in_segment;
      for (const FlatArray& array : arrays_of(trainer, shards.units[unit], segment))
        arrays_.push_back(array.slice(first, share.count));
    }
  }
}

int64_t RankShare::bytes() const {
  int64_t total = std::ssize(copy_);
  for (const FlatArray& array : arrays_) total += array.elements() * kElementBytes;
  return total;
}

void RankShare::copy_to(char* room) {
  // A GPU's values pass through a staging buffer of this size.
  constexpr int64_t kStagedElements = int64_t{1} << 24;
  copy_ = {room, static_cast<size_t>(bytes())};
  for (const FlatArray& array : std::exchange(arrays_, {})) {
    const bool on_cpu = array.device() == Device::cpu;
    for_chunks(array, on_cpu && array.is_lean() ? kChunkElements : kStagedElements, [&](const Tensor& chunk) {
      const Download staged =
          on_cpu ? Download() : runtime_of(chunk.device()).download(chunk.data(), chunk.bytes());
      const std::byte* from = staged ? staged() : chunk.data();
      cpu::parallel_ranges(chunk.bytes(), 1 << 18, [&](int64_t begin, int64_t end) {
        std::memcpy(room + begin, from + begin, end - begin);
      });
      room += chunk.bytes();
    });
  }
}

Manifest::RankFile RankShare::write(const std::filesystem::path& path) const {
  File file(path, File::Mode::replace);
  Checksum checksum;
  const auto append = [&](std::string_view bytes) {
    checksum.add(bytes);
    file.append(bytes);
  };
  for (size_t first = 0; first < copy_.size(); first += kChunkElements * kElementBytes)
    append(copy_.substr(first, kChunkElements * kElementBytes));
  for (const FlatArray& array : arrays_) {
    for_chunks(array, kChunkElements, [&](const Tensor& chunk) {
      const Tensor on_host = chunk.to(Device::cpu);
      append({on_host.data<char>(), static_cast<size_t>(on_host.bytes())});
    });
  }
  file.finish();
  Manifest::RankFile written = description_;
  written.set_checksum(checksum.value());
  return written;
}

void verify_rank_file(const Manifest& manifest, const std::filesystem::path& checkpoint, int rank) {
  const File file(rank_file(checkpoint, rank), File::Mode::read);
  int64_t elements = 0;
  for (const Manifest::Piece& piece : manifest.files(rank).pieces())
    elements += stored_elements(manifest, piece);
  const int64_t size = elements * kElementBytes;
  require(file.size() == size, "{} has {} bytes, not {}", file.path(), file.size(), size);
  Checksum checksum;
  std::string chunk;
  for (int64_t first = 0; first < size; first += std::ssize(chunk)) {
    chunk.resize(std::min(kChunkElements * kElementBytes, size - first));
    file.read(first, std::ssize(chunk), chunk.data());
    checksum.add(chunk);
  }
  require(checksum.value() == manifest.files(rank).checksum(), "{} does not match its checksum", file.path());
}

std::map<std::string, Initializer> stored_masters(const Manifest& manifest,
                                                  const std::filesystem::path& checkpoint) {
  std::map<std::string, Initializer> masters;
  for (int index = 0; std::vector<StoredPiece> & pieces : pieces_by_parameter(manifest))
    masters[manifest.parameters(index++).name()] = StoredArray{checkpoint, std::move(pieces), 0};
  return masters;
}

void load_rank_files(Trainer& trainer, const Manifest& manifest, const std::filesystem::path& checkpoint) {
  const std::vector<std::vector<StoredPiece>> pieces = pieces_by_parameter(manifest);
  const std::map<std::string, int> indices = parameter_indices(manifest);
  ModelShards& shards = trainer.shards();
  shards.weights.settle();
  for (const FlatUnit& unit : shards.units) {
    for (const FlatUnit::Segment& segment : unit.segments) {
      const int index = indices.at(segment.parameter->name());
      // The arrays that both have come first, and in the same order.
      for (int array = 0; const FlatArray& own : arrays_of(trainer, unit, segment)) {
        own.change([&](const Tensor& values) {
          array <= manifest.parameters(index).state_size()
              ? unit.fill(values, segment, StoredArray{checkpoint, pieces[index], array}, {})
              : values.zero();
        });
        ++array;
      }
    }
  }
  for (size_t unit = 0; unit < shards.units.size(); ++unit) shards.round_and_refresh(unit);
}

}  // namespace mantissa
