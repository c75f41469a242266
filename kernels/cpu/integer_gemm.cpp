#include "kernels/cpu/integer_gemm.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/scale_rules.h"
#include "kernels/cpu/scratch.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace mantissa::cpu {
namespace {

// Code 1 is the smallest positive value of a minifloat and of an integer.
float step_of(const ElementFormat& element) { return decode(element, 1); }

bool fits_bytes(const QuantSpec& spec) {
  const ElementFormat& element = spec.element;
  return (spec.block_scale == BlockScale::e8m0 || spec.block_scale == BlockScale::e4m3) &&
         element.bits <= 6 && element.kind != ElementFormat::Kind::codebook &&
         element.specials == ElementFormat::Specials::none &&
         max_value(element) <= INT8_MAX * step_of(element);
}

}  // namespace

bool multiply_as_integers(const QuantSpec& a, const QuantSpec& b) {
  const int64_t block = a.block.columns;
  return (block == 16 || block == 32) && b.block.columns == block && fits_bytes(a) && fits_bytes(b);
}

#ifdef __x86_64__

// Highway's releases in our distributions have no byte products, so this file uses the instructions directly.
#define MANTISSA_VNNI __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")))

namespace {

constexpr int64_t kLines = 16;  // a strip's rows of the left operand, or columns of the right
constexpr int64_t kChunk = 64;  // the codes that one vector of bytes holds
// VNNI's right factor is unsigned, so it is stored with this added.
constexpr int kOffset = 128;

// Sixteen lines of an operand, along the whole summed axis. Each vector of `quads` holds four consecutive
// elements of every line, and `scales` holds a vector for each block.
struct Strip {
  static int64_t floats(int64_t depth, int64_t block) {
    return round_up(depth, kChunk) * kLines / 4 + ceil_div(depth, block) * kLines;
  }

  Strip(float* memory, int64_t depth)
      : quads(reinterpret_cast<int32_t*>(memory)), scales(memory + round_up(depth, kChunk) * kLines / 4) {}

  int32_t* quads;
  float* scales;
};

// A wrapper, because a template argument would lose the vector's attributes.
struct Bytes {
  __m512i lanes;
};
struct Sums {
  __m512 lanes;
};

// Packs an operand into strips.
class Operand {
 public:
  // `along_rows` says whether the summed axis runs along the stored rows.
  Operand(const QuantizedTensor& matrix, bool along_rows, int offset)
      : matrix_(matrix), along_rows_(along_rows), bits_(matrix.spec.element.bits) {
    const ElementFormat& element = matrix.spec.element;
    const float step = step_of(element);
    for (int byte = 0; byte < kChunk; ++byte) {
      steps_[byte] = static_cast<int>(decode(element, byte % (1 << bits_)) / step) + offset;
      // Each 64-bit word first gets the bytes that hold its eight codes, and then each code is shifted out.
      const int word = byte / 8, place = byte % 8, first_bit = 2 * word * bits_;
      sources_[byte] = along_rows ? word * bits_ + place : place / 2 * 16 + first_bit / 8 + place % 2;
      shifts_[byte] = along_rows ? place * bits_ : place % 4 * 16 + first_bit % 8 + place / 4 * bits_;
    }
    // A subnormal scale would make every product slow. It belongs to a block of zeros, or nearly so.
    for (uint32_t code = 0; code < scales_.size(); ++code) {
      const float scale = step * read_block_scale(matrix.spec.block_scale, &code, 0);
      scales_[code] = std::abs(scale) < kSmallestNormalFloat ? 0 : scale;
    }
  }

  int64_t depth() const { return along_rows_ ? matrix_.columns : matrix_.rows; }
  int64_t block() const { return along_rows_ ? matrix_.spec.block.columns : matrix_.spec.block.rows; }

  // `first` is a multiple of `kLines`. Lines past the matrix's last get values that nothing may use.
  void pack(int64_t first, const Strip& strip) const {
    along_rows_ ? pack_rows(first, strip.quads) : pack_columns(first, strip.quads);
    const BlockShape shape = matrix_.block();
    const int64_t across = matrix_.block_scales.columns(),
                  last = (along_rows_ ? matrix_.rows : matrix_.columns) - 1;
    const int64_t blocks = ceil_div(depth(), block()), apart = along_rows_ ? 1 : across,
                  sharing = along_rows_ ? shape.rows : shape.columns;
    for (int64_t line = 0; line < kLines; ++line) {
      const int64_t own = std::min(first + line, last), place = sharing == 1 ? own : own / sharing;
      const uint8_t* codes = matrix_.block_scales.data<uint8_t>() + (along_rows_ ? place * across : place);
      for (int64_t index = 0; index < blocks; ++index)
        strip.scales[index * kLines + line] = scales_[codes[index * apart]];
    }
  }

 private:
  MANTISSA_VNNI __m512i unpacked(__m512i stored) const {
    const __m512i words = _mm512_maskz_permutexvar_epi8(~0ULL, _mm512_loadu_si512(sources_.data()), stored);
    const __m512i codes =
        _mm512_maskz_multishift_epi64_epi8(~0ULL, _mm512_loadu_si512(shifts_.data()), words);
    return _mm512_maskz_permutexvar_epi8(~0ULL, codes, _mm512_loadu_si512(steps_.data()));
  }

  MANTISSA_VNNI void pack_rows(int64_t first, int32_t* quads) const {
    const int64_t row_bytes = matrix_.codes.columns(), chunk_bytes = kChunk * bits_ / 8,
                  last = matrix_.rows - 1;
    const auto* codes = matrix_.codes.data<uint8_t>();
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    for (int64_t byte = 0; byte < row_bytes; byte += chunk_bytes, quads += kLines * kLines) {
      const uint64_t inside = (uint64_t{1} << std::min(chunk_bytes, row_bytes - byte)) - 1;
      std::array<Bytes, kLines> lines;
#pragma GCC unroll 16
      for (int64_t line = 0; line < kLines; ++line)
        lines[line].lanes = unpacked(
            _mm512_maskz_loadu_epi8(inside, codes + std::min(first + line, last) * row_bytes + byte));
        // Separating the even lanes from the odd ones four times transposes them.
#pragma GCC unroll 4
      for (int round = 0; round < 4; ++round) {
        const std::array<Bytes, kLines> mixed = lines;
#pragma GCC unroll 8
        for (int64_t i = 0; i < kLines / 2; ++i) {
          lines[i].lanes = _mm512_permutex2var_epi32(mixed[2 * i].lanes, even, mixed[2 * i + 1].lanes);
          lines[i + kLines / 2].lanes =
              _mm512_permutex2var_epi32(mixed[2 * i].lanes, odd, mixed[2 * i + 1].lanes);
        }
      }
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLines; ++i) _mm512_storeu_si512(quads + i * kLines, lines[i].lanes);
    }
  }

  MANTISSA_VNNI void pack_columns(int64_t first, int32_t* quads) const {
    const int64_t row_bytes = matrix_.codes.columns(), rows = matrix_.rows, end = round_up(rows, block());
    const uint8_t* codes = matrix_.codes.data<uint8_t>() + first * bits_ / 8;
    for (int64_t top = 0; top < end; top += 4, quads += kLines) {
      __m512i stored = _mm512_setzero_si512();
      // A load may read past the tensor's end (see `Allocator`).
#pragma GCC unroll 4
      for (int row = 0; row < 4; ++row) {
        if (top + row < rows)
          stored = _mm512_mask_broadcast_i32x4(
              stored, 0xF << 4 * row,
              _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + (top + row) * row_bytes)));
      }
      _mm512_storeu_si512(quads, unpacked(stored));
    }
  }

  const QuantizedTensor& matrix_;
  bool along_rows_;
  int bits_;
  std::array<uint8_t, kChunk> steps_{}, sources_{}, shifts_{};
  std::array<float, 256> scales_{};
};

// For each block and line of the left strip, what the right operand's offset adds to their product, negated.
MANTISSA_VNNI void find_corrections(const Strip& left, int64_t blocks, int64_t block, int32_t* corrections) {
  const int32_t* quads = left.quads;
  for (int64_t index = 0; index < blocks; ++index) {
    __m512i sums = _mm512_setzero_si512();
    for (int64_t k = 0; k < block; k += 4, quads += kLines)
      sums =
          _mm512_dpbusd_epi32(sums, _mm512_set1_epi8(static_cast<char>(kOffset)), _mm512_loadu_si512(quads));
    _mm512_storeu_si512(corrections + index * kLines, _mm512_sub_epi32(_mm512_setzero_si512(), sums));
  }
}

constexpr int kPatchRows = 4, kPatchStrips = 2;

// Multiplies `kPatchRows` lines of the left strip, from `line` on, by two strips that lie `apart`.
template <int Block>
MANTISSA_VNNI void multiply_patch(const Strip& left, const int32_t* corrections, int64_t line,
                                  const Strip& right, int64_t apart, int64_t blocks, float* out,
                                  int64_t out_stride) {
  constexpr int kVectors = kPatchRows * kPatchStrips;
  std::array<Sums, kVectors> sums{};
  const int32_t *a = left.quads + line, *b = right.quads;
  for (int64_t at = 0; at < blocks * kLines; at += kLines) {
    std::array<Bytes, kVectors> whole;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i)
      whole[i].lanes = _mm512_set1_epi32(corrections[at + line + i / kPatchStrips]);
#pragma GCC unroll 8
    for (int k = 0; k < Block; k += 4, a += kLines, b += kLines) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        whole[i].lanes = _mm512_dpbusd_epi32(whole[i].lanes, _mm512_loadu_si512(b + i % kPatchStrips * apart),
                                             _mm512_set1_epi32(a[i / kPatchStrips]));
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      const __m512 scales = _mm512_mul_ps(_mm512_loadu_ps(right.scales + i % kPatchStrips * apart + at),
                                          _mm512_set1_ps(left.scales[at + line + i / kPatchStrips]));
      sums[i].lanes =
          _mm512_fmadd_ps(_mm512_maskz_cvtepi32_ps(0xFFFF, whole[i].lanes), scales, sums[i].lanes);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kVectors; ++i)
    _mm512_storeu_ps(out + (line + i / kPatchStrips) * out_stride + i % kPatchStrips * kLines, sums[i].lanes);
}

}  // namespace

bool has_byte_products() {
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi");
}

void integer_multiply(const QuantizedTensor& a, const QuantizedTensor& b, const kernels::GemmOptions& options,
                      FunctionRef<void(const Tile&, const float*, int64_t)> finish) {
  constexpr int64_t kPatchColumns = kPatchStrips * kLines;
  const Operand left(a, !options.transpose_a, 0), right(b, options.transpose_b, kOffset);
  const int64_t depth = left.depth(), block = left.block(), blocks = ceil_div(depth, block),
                floats = Strip::floats(depth, block);
  const int64_t cached_patches =
      std::clamp<int64_t>(panel_bytes() / (kPatchStrips * floats * size_of(DType::fp32)), 1, 32);
  const auto multiply = block == 16 ? multiply_patch<16> : multiply_patch<32>;
  for_each_tile(options.transpose_a ? a.columns : a.rows, options.transpose_b ? b.rows : b.columns, depth,
                {kLines, 128 * kLines, kPatchColumns, cached_patches * kPatchColumns}, [&](const Tile& tile) {
                  const int64_t width = round_up(tile.columns, kPatchColumns);
                  const auto [panels, of_left, of_corrections, sums] =
                      scratch(width / kLines * floats, floats, blocks * kLines, kLines * width);
                  for (int64_t column = 0; column < width; column += kLines)
                    right.pack(tile.first_column + column, {panels + column / kLines * floats, depth});
                  const Strip strip(of_left, depth);
                  auto* corrections = reinterpret_cast<int32_t*>(of_corrections);
                  for (int64_t top = 0; top < tile.rows; top += kLines) {
                    const int64_t rows = std::min(kLines, tile.rows - top);
                    left.pack(tile.first_row + top, strip);
                    find_corrections(strip, blocks, block, corrections);
                    for (int64_t column = 0; column < width; column += kPatchColumns) {
                      for (int64_t line = 0; line < rows; line += kPatchRows)
                        multiply(strip, corrections, line, {panels + column / kLines * floats, depth}, floats,
                                 blocks, sums + column, width);
                    }
                    finish({tile.first_row + top, rows, tile.first_column, tile.columns}, sums, width);
                  }
                });
}

#else

bool has_byte_products() { return false; }

void integer_multiply(const QuantizedTensor& /*a*/, const QuantizedTensor& /*b*/,
                      const kernels::GemmOptions& /*options*/,
                      FunctionRef<void(const Tile&, const float*, int64_t)> /*finish*/) {
  fail("this processor has no VNNI");
}

#endif

}  // namespace mantissa::cpu
