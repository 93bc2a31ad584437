#include "nearest.h"

#include "../split.h"

namespace surefoot::bits {
namespace {

// Fewer rows than this are sorted before another thread would wake.
constexpr int64_t kRowsPerTask = 1 << 12;

}  // namespace

Selection::Selection(const Request& request, int64_t queries, int64_t slices)
    : request_(request), queries_(queries), slices_(slices) {
  nearest_.reserve(queries * slices);
  for (int64_t i = 0; i < queries * slices; ++i) {
    nearest_.emplace_back(request.k, request.limits[i % queries]);
  }
}

Found Selection::finish(Team& team) {
  Found out;
  std::vector<int64_t> starts{0};
  for (int64_t i = 0; i < queries_; ++i) {
    int64_t held = 0;
    for (int64_t slice = 0; slice < slices_; ++slice) held += of(i, slice).size();
    out.counts.push_back(std::min(held, request_.k));
    starts.push_back(starts.back() + out.counts.back());
  }
  out.keys.resize(starts.back());
  out.ids.resize(starts.back());
  const int64_t tasks = std::min(queries_, ceil_div(starts.back(), kRowsPerTask));
  team.run(tasks, [&](int64_t task) {
    const int64_t end = part_start(queries_, tasks, task + 1);
    for (int64_t i = part_start(queries_, tasks, task); i < end; ++i) {
      std::vector<Nearest::Row> rows = std::move(of(i, 0).held());
      for (int64_t slice = 1; slice < slices_; ++slice) {
        const std::vector<Nearest::Row> more = std::move(of(i, slice).held());
        rows.insert(rows.end(), more.begin(), more.end());
      }
      std::sort(rows.begin(), rows.end());
      for (int64_t j = 0; j < out.counts[i]; ++j) {
        out.keys[starts[i] + j] = rows[j].key;
        out.ids[starts[i] + j] = rows[j].id;
      }
    }
  });
  return out;
}

}  // namespace surefoot::bits
