// Plain C++ for any processor. The compiler vectorises the four-lane loops where it can.
#include "scan_tile.h"

namespace surefoot {
namespace {

struct Portable {
  static constexpr int kLanes = 4, kIntQueries = 2, kFloatQueries = 2, kWholeStrips = 2;
  static constexpr int kRowOffset = 0;
  static constexpr bool kNarrowSums = false, kInt16 = false;

  template <class T>
  struct Lanes {
    T at[kLanes];
  };
  using Ints = Lanes<int32_t>;
  using Floats = Lanes<float>;

  template <class T, class Lane>
  static SUREFOOT_INLINE Lanes<T> each(Lane lane) {
    return {{T(lane(0)), T(lane(1)), T(lane(2)), T(lane(3))}};
  }
  template <class T>
  static Lanes<T> read_lanes(const void* from) {
    Lanes<T> lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }

  template <class T>
  static Lanes<T> splat(T value) {
    return {{value, value, value, value}};
  }
  template <class T>
  static void pin(Lanes<T>&) {}
  static Ints load_ints(const void* from) { return read_lanes<int32_t>(from); }
  static Floats load_floats(const void* from) { return read_lanes<float>(from); }
  static Floats to_floats(Ints a) {
    return each<float>([&](int l) { return a.at[l]; });
  }
  template <class T>
  static Lanes<T> max(Lanes<T> a, Lanes<T> b) {
    return each<T>([&](int l) { return a.at[l] > b.at[l] ? a.at[l] : b.at[l]; });
  }
  static Floats min(Floats a, Floats b) {
    return each<float>([&](int l) { return a.at[l] < b.at[l] ? a.at[l] : b.at[l]; });
  }
  static Floats add(Floats a, Floats b) {
    return each<float>([&](int l) { return a.at[l] + b.at[l]; });
  }
  static Floats fma(Floats a, Floats b, Floats c) {
    return each<float>([&](int l) { return a.at[l] * b.at[l] + c.at[l]; });
  }
  static Floats minus_gap(Floats a, Floats b) {
    return each<float>([&](int l) { return -fabsf(a.at[l] - b.at[l]); });
  }
  static Ints dot4(Ints sum, Ints rows, Ints query) {
    const auto code = [](int32_t word, int byte) { return int8_t(uint32_t(word) >> (8 * byte)); };
    return each<int32_t>([&](int l) {
      int32_t total = sum.at[l];
      for (int byte = 0; byte < 4; ++byte)
        total += code(rows.at[l], byte) * code(query.at[l], byte);
      return total;
    });
  }
  static void store(float* to, Floats a) { memcpy(to, &a, sizeof a); }
  static float highest(Floats a) {
    return higher(higher(a.at[0], a.at[1]), higher(a.at[2], a.at[3]));
  }
  static Floats where_reaching(Floats a, Floats b, Floats then, Floats otherwise) {
    return each<float>([&](int l) { return a.at[l] >= b.at[l] ? then.at[l] : otherwise.at[l]; });
  }
  static unsigned equal(Ints a, Ints b) {
    unsigned mask = 0;
    for (int l = 0; l < kLanes; ++l) mask |= unsigned(a.at[l] == b.at[l]) << l;
    return mask;
  }
  static unsigned reaching(Floats a, Floats b) {
    unsigned mask = 0;
    for (int l = 0; l < kLanes; ++l) mask |= unsigned(a.at[l] >= b.at[l]) << l;
    return mask;
  }
};

}  // namespace

extern const Kernel kPortable = make_kernel<Portable>("portable");

}  // namespace surefoot
