#include "finite.h"

#include <cstring>

#include "split.h"

namespace surefoot {

bool all_finite(const float* values, int64_t count, Team& team) {
  constexpr int64_t kValuesPerTask = 1 << 17;
  constexpr uint32_t kExponent = 0x7f800000, kExponentUnit = 0x00800000;
  std::atomic<bool> finite{true};
  team.run(ceil_div(count, kValuesPerTask), [&](int64_t task) {
    const int64_t first = task * kValuesPerTask, end = std::min(count, first + kValuesPerTask);
    uint32_t carries = 0;  // only an exponent of all ones carries into the sign
    for (int64_t i = first; i < end; ++i) {
      uint32_t bits;
      std::memcpy(&bits, values + i, sizeof bits);
      carries |= (bits & kExponent) + kExponentUnit;
    }
    if (carries >> 31) finite = false;
  });
  return finite;
}

}  // namespace surefoot
