#include "copy.h"

#include <cstring>

#include "split.h"

namespace surefoot {
namespace {

constexpr int64_t kBytesPerTask = 512 << 10;

template <int Width>
void gather(const char* from, int64_t stride, int64_t count, char* out) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * Width, from + i * stride, Width);
}

}  // namespace

void copy(const Matrix& from, int64_t width, char* out, Team& team) {
  const int64_t row_bytes = from.dims * width;
  const int64_t piece = std::max<int64_t>(1, kBytesPerTask / row_bytes);
  const bool whole_rows = from.dim_stride == width || from.dims == 1;
  const auto spaced = width == 1   ? gather<1>
                      : width == 2 ? gather<2>
                      : width == 4 ? gather<4>
                                   : gather<8>;
  team.run(ceil_div(from.rows, piece), [&](int64_t task) {
    const int64_t first = task * piece, count = std::min(piece, from.rows - first);
    const char* source = from.data + first * from.row_stride;
    char* target = out + first * row_bytes;
    if (whole_rows && from.row_stride == row_bytes) {
      std::memcpy(target, source, count * row_bytes);
      return;
    }
    for (int64_t i = 0; i < count; ++i, source += from.row_stride, target += row_bytes) {
      if (whole_rows) {
        std::memcpy(target, source, row_bytes);
      } else {
        spaced(source, from.dim_stride, from.dims, target);
      }
    }
  });
}

}  // namespace surefoot
