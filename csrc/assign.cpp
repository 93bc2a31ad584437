#include "assign.h"

#include <numeric>
#include <utility>

#include "dense.h"
#include "prefetch.h"

namespace surefoot {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Covers rounding a distance to float32, and the formula's own relative error.
constexpr float kWider = 1 + 0x1p-20f, kNarrower = 1 - 0x1p-20f, kTiny = 0x1p-60f;
// A block's upper bounds for so many centres stay in the second-level cache.
constexpr int64_t kCentresAtOnce = 2048;
// Fewer products than this are scanned before another thread would wake.
constexpr int64_t kProductsPerPiece = 1 << 22;

float wider(float distance) { return distance * kWider + kTiny; }
float narrower(float distance) { return distance * kNarrower; }

float root(double squared) {
  const double above_zero = squared > 0 ? squared : 0;
  return std::sqrt(float(above_zero < 0x1p126 ? above_zero : 0x1p126));
}

// One row's scan so far.
struct Progress {
  int64_t row;
  TopTwo top;
  float threshold;  // a centre with a lower upper bound is not the nearest
  std::vector<Candidate> candidates;
};

// One thread's rows, which wait until they fill a block.
class BlockAssigner {
 public:
  BlockAssigner(const Kernel& kernel, const Format& format, const Assigned& rows,
                const Centres& centres, const FormulaRows& measured)
      : kernel_(kernel),
        rows_(rows),
        centres_(centres.packed),
        block_(kDenseQueries, format, centres_.words),
        scan_(kernel, format, centres_, kDenseQueries, std::min(centres_.count, kCentresAtOnce)),
        formula_(measured, rows.rows),
        collected_(new Candidate[kCentresAtOnce]) {}

  void add(int64_t row) {
    progress_[block_.packed.count].row = row;
    block_.append(rows_.packed, row);
    if (block_.packed.count == kDenseQueries) flush();
  }

  void flush() {
    const int count = int(block_.packed.count);
    for (int64_t first = 0; count && first < centres_.count; first += kCentresAtOnce) {
      scan_.run(block_.packed, first, int(std::min(kCentresAtOnce, centres_.count - first)));
      TopTwo tops[kDenseQueries];
      scan_.top_two(count, tops);
      for (int i = 0; i < count; ++i) select(i, tops[i], int32_t(first));
    }
    for (int i = 0; i < count; ++i) settle(progress_[i]);
    block_.packed.count = 0;
  }

  int64_t keys = 0;  // how often the formula ran

 private:
  ScoreScale scale_of(int64_t row) const {
    return {rows_.terms, rows_.packed.count, row, rows_.rows.dims};
  }

  void select(int i, TopTwo top, int32_t first) {
    Progress& progress = progress_[i];
    top.position += first;
    const Tile& tile = centres_.tiles[top.position / kTileRows];
    const double error = double(block_.packed.length[i]) * tile.residual +
                         double(block_.packed.residual[i]) * tile.length;
    const float sure =
        scale_of(progress.row).threshold_at_score(top.first - 2 * error - tile.slack);
    if (!first) {
      progress.top = top;
      progress.threshold = sure;
      progress.candidates.clear();
    } else {
      const TopTwo before = progress.top;
      if (top.first > before.first) progress.top = top;
      progress.top.second = std::max(progress.top.second, std::min(top.first, before.first));
      progress.threshold = std::max(progress.threshold, sure);
    }
    if (top.second >= progress.threshold) {
      const int found = kernel_.collect(scan_[i], progress.threshold, kInfinity, collected_.get());
      for (int at = 0; at < found; ++at) {
        progress.candidates.push_back(
            {first + collected_[at].position, collected_[at].upper_bound});
      }
      prefetch_row(rows_.rows, progress.row);
    } else if (centres_.count > kCentresAtOnce && top.first >= progress.threshold) {
      progress.candidates.push_back({top.position, top.first});
    }
  }

  void settle(Progress& progress) {
    const ScoreScale scale = scale_of(progress.row);
    const TopTwo& top = progress.top;
    const int32_t likeliest = centres_.order[top.position];
    const int32_t label = top.second < progress.threshold ? likeliest : resolve(progress, scale);
    rows_.labels[progress.row] = label;
    rows_.own[progress.row] = wider(root(scale.most_squared(progress.threshold)));
    rows_.others[progress.row] =
        narrower(root(scale.least_squared(label == likeliest ? top.second : top.first)));
  }

  // By the formula, the likeliest centre first, since its key rules out most of the others.
  int32_t resolve(Progress& progress, const ScoreScale& scale) {
    formula_.set_queries(progress.row);
    Neighbour best{double(kInfinity), centres_.count};
    Candidate some[kFormulaRows] = {{progress.top.position, progress.top.first}};
    auto next = progress.candidates.begin();
    for (int count = 1; count;) {
      double found[kFormulaRows];
      formula_.keys([&](int64_t i) { return centres_.order[some[i].position]; }, count, found);
      keys += count;
      for (int i = 0; i < count; ++i) {
        best = std::min(best, Neighbour{found[i], centres_.order[some[i].position]});
      }
      progress.threshold = std::max(progress.threshold, scale.threshold_at_key(best.key));
      for (count = 0; count < kFormulaRows && next != progress.candidates.end(); ++next) {
        some[count] = *next;
        count += int(next->upper_bound >= progress.threshold) &
                 (next->position != progress.top.position);
      }
    }
    return int32_t(best.id);
  }

  const Kernel& kernel_;
  const Assigned& rows_;
  const PackedRows& centres_;
  QueryBlock block_;
  DenseScan scan_;
  Formula formula_;
  const std::unique_ptr<Candidate[]> collected_;
  Progress progress_[kDenseQueries];
};

// Loosens the bounds of `count` rows by the centres' moves, and lists those that are now in doubt.
int64_t list_doubtful(const Assigned& rows, const float* moves, float farthest, int64_t first,
                      int64_t count, int64_t* out) {
  int64_t listed = 0;
  for (int64_t row = first; row < first + count; ++row) {
    const float own = wider(rows.own[row] + moves[rows.labels[row]]);
    const float others = narrower(rows.others[row] - farthest);
    rows.own[row] = own;
    rows.others[row] = others;
    out[listed] = row;
    listed += !(own < others);
  }
  return listed;
}

}  // namespace

bool assign(const Kernel& kernel, const Format& format, const Assigned& rows,
            const Centres& centres, int64_t most_keys, Team& team) {
  const int64_t n = rows.packed.count, k = centres.packed.count;
  const int64_t products = (k + 256) * (rows.rows.padded() + 8);
  const int64_t piece = ceil_div(kProductsPerPiece, products * kDenseQueries) * kDenseQueries;
  const float farthest = centres.moves ? *std::max_element(centres.moves, centres.moves + k) : 0;
  const FormulaRows measured(kernel, centres.matrix, format.measure, n);
  std::atomic<int64_t> next{0}, keys{0};
  team.run(std::min<int64_t>(team.threads(), ceil_div(n, piece)), [&](int64_t) {
    BlockAssigner assigner(kernel, format, rows, centres, measured);
    std::vector<int64_t> listed(piece);
    for (int64_t first; keys <= most_keys && (first = next.fetch_add(piece)) < n;) {
      if (team.stopped()) return;
      int64_t count = std::min(piece, n - first);
      if (centres.moves) {
        count = list_doubtful(rows, centres.moves, farthest, first, count, listed.data());
      } else {
        std::iota(listed.begin(), listed.end(), first);
      }
      for (int64_t i = 0; i < count; ++i) assigner.add(listed[i]);
      keys += std::exchange(assigner.keys, 0);
    }
    assigner.flush();
  });
  return keys <= most_keys;
}

}  // namespace surefoot
