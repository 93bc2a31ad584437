#include "dense_search.h"

#include <optional>
#include <stdexcept>

#include "dense.h"
#include "nearest_row.h"
#include "prefetch.h"

namespace surefoot {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
// Fewer products than this are scanned before another thread would wake.
constexpr int64_t kProductsPerTask = 1 << 21;
// For each row: a query's upper bound and its share of a maximum; a thread's candidate and key.
constexpr int64_t kQueryBytes = 5, kThreadBytes = 24;

// After a tile of queries that NearestRow left much in doubt, so many go straight to the scan.
constexpr int kTilesSkipped = 16;

// Applies the formula to the rows with the highest upper bounds, and then to those that could
// still beat the k-th key. That leaves nothing to certify.
class Selector {
 public:
  Selector(const Kernel& kernel, const Stored& stored, const PackedRows& rows,
           const FormulaRows& measured, const Matrix& queries, const DenseRequest& request)
      : kernel_(kernel),
        ids_(stored.ids),
        order_(rows.order),
        k_(int(std::min(request.k, rows.count))),
        capacity_(request.capacity),
        formula_(measured, queries),
        candidates_(new Candidate[rows.count + kTileRows]) {}

  // False if the query needs more rows than the capacity. `top` is read only if k is 1.
  bool select(int64_t query, const UpperBounds& bounds, const TopTwo& top,
              const ScoreScale& scale) {
    nearest_.clear();
    formula_.set_queries(query);
    Candidate* const listed = candidates_.get();
    Candidate *measured = listed + 1, *end = measured;
    float cut, highest_unlisted;
    if (k_ == 1) {
      if (!(top.first >= kLowest)) return false;
      listed[0] = {top.position, top.first};
      cut = top.first, highest_unlisted = top.second;
      if (top.second == cut) end = listed + kernel_.collect(bounds, cut, kInfinity, listed);
    } else {
      highest_unlisted = cut = kernel_.cut(bounds, k_);
      measured = end = listed + kernel_.collect(bounds, cut, kInfinity, listed);
      if (end - listed > 2 * k_) {
        measured = listed + k_;
        std::nth_element(listed, measured, end,
                         [](Candidate a, Candidate b) { return a.upper_bound > b.upper_bound; });
      }
    }
    measure(listed, measured, scale);
    const float threshold =
        int(nearest_.size()) < k_ ? kLowest : scale.threshold_at_key(nearest_.back().key);
    end = std::remove_if(measured, end, [&](Candidate c) { return c.upper_bound < threshold; });
    if (highest_unlisted >= threshold) end += kernel_.collect(bounds, threshold, cut, end);
    if (end - listed > capacity_) return false;
    if (measured < end) measure(measured, end, scale);
    return true;
  }

  const std::vector<Neighbour>& nearest() const { return nearest_; }

 private:
  // Leaves the best k so far, in order.
  void measure(const Candidate* from, const Candidate* to, const ScoreScale& scale) {
    const size_t held = nearest_.size(), count = size_t(to - from);
    const auto row_at = [&](int64_t i) { return order_[from[i].position]; };
    if (keys_.size() < count) keys_.resize(count);
    formula_.keys(row_at, int64_t(count), keys_.data());
    const double worst = held < size_t(k_) ? double(kInfinity) : nearest_.back().key;
    nearest_.resize(held + count);
    Neighbour* end = nearest_.data() + held;
    for (size_t i = 0; i < count; ++i) {
      if (scale.is_above(keys_[i], from[i].upper_bound)) {
        throw std::out_of_range("a row scored above its own upper bound");
      }
      *end = {keys_[i], ids_[row_at(int64_t(i))]};
      end += keys_[i] <= worst;
    }
    const size_t total = size_t(end - nearest_.data());
    if (total > held) sort_neighbours(nearest_.data(), total);
    nearest_.resize(std::min(total, size_t(k_)));
  }

  const Kernel& kernel_;
  const int64_t* const ids_;
  const int32_t* const order_;
  const int k_;
  const int64_t capacity_;
  Formula formula_;
  const std::unique_ptr<Candidate[]> candidates_;
  std::vector<double> keys_;
  std::vector<Neighbour> nearest_;
};

void write(const std::vector<Neighbour>& nearest, int64_t k, double* keys, int64_t* ids) {
  for (int64_t i = 0; i < k; ++i) {
    const bool present = i < int64_t(nearest.size());
    keys[i] = present ? nearest[i].key : double(kInfinity);
    ids[i] = present ? nearest[i].id : -1;
  }
}

}  // namespace

void dense_search(const Kernel& kernel, const Format& format, const Normalization& normalization,
                  const Stored& stored, const PackedRows& all_rows, const Matrix& queries,
                  const DenseRequest& request, const DenseAnswer& out, Team& team) {
  const int64_t m = queries.rows, n = all_rows.count, k = request.k;
  PackedRows rows = all_rows;
  std::vector<float> masked;
  if (request.allowed) rows.bias = (masked = masked_bias(rows, request.allowed)).data();
  const FormulaRows measured(kernel, stored.rows, stored.measure, m * k);

  const int64_t products = (n + 64 * k + 256) * queries.padded();
  const int64_t tasks =
      std::clamp<int64_t>(std::min(m / ceil_div(kProductsPerTask, products),
                                   request.workspace / (n * (kThreadBytes + kQueryBytes))),
                          1, team.threads());
  const int64_t fitting = (request.workspace / (tasks * n) - kThreadBytes) / kQueryBytes;
  const int block =
      int(std::clamp<int64_t>(std::min(fitting, ceil_div(m, tasks)), 1, kDenseQueries));
  std::optional<NearestRow> few;
  if (k == 1 && format.bits == 32 && NearestRow::suits(stored.measure, n, queries.dims, m)) {
    few.emplace(kernel, normalization, stored, request.allowed, queries);
  }
  const int step = few ? kTileRows : block;
  const int64_t piece = step * std::clamp<int64_t>(m / (16 * tasks * step), 1, 8);
  // A piece of such queries could take seconds, so each tile and each query looks for Ctrl-C.
  Team* const watched = products > kProductsPerTask ? &team : nullptr;
  const auto stopped = [watched] { return watched && watched->stopped(); };
  std::atomic<int64_t> next{0};
  team.run(tasks, [&](int64_t) {
    QueryBlock packed(block, format, rows.words);
    DenseScan scan(kernel, format, rows, block, n);
    Selector selector(kernel, stored, rows, measured, queries, request);
    Team alone(1, nullptr);
    const auto scan_block = [&](int64_t first, int count) {
      TopTwo tops[kDenseQueries];
      double terms[3 * kDenseQueries];
      Matrix some = queries;
      some.data += first * queries.row_stride;
      some.rows = packed.packed.count = count;
      pack_queries(kernel, some, normalization, format, packed.packed, terms, alone);
      scan.run(packed.packed, 0, int(n), watched);
      if (stopped()) return;
      if (std::min(k, n) == 1) scan.top_two(count, tops);
      for (int i = 0; i < count && !stopped(); ++i) {
        const ScoreScale scale(terms, count, i, queries.dims);
        const int64_t query = first + i;
        if (query + block < m) prefetch_row(queries, query + block);
        out.settled[query] = !scale.too_far() && selector.select(query, scan[i], tops[i], scale);
        write(selector.nearest(), k, out.keys + query * k, out.ids + query * k);
      }
    };
    const auto scan_range = [&](int64_t first, int64_t end) {
      for (; first < end; first += block)
        scan_block(first, int(std::min<int64_t>(block, end - first)));
    };
    std::optional<NearestRow::Search> search;
    if (few) search.emplace(*few);
    int skipped = 0;
    const auto answer = [&](int64_t first, int64_t end) {
      if (!search || skipped-- > 0) return scan_range(first, end);
      const auto doubtful = search->run(first, {out.keys, out.ids});
      skipped = doubtful.count() > kTileRows / 4 ? kTilesSkipped : 0;
      if (skipped) return scan_range(first, end);
      std::fill(out.settled + first, out.settled + end, true);
      for (int i = 0; doubtful.any() && i < kTileRows; ++i) {
        if (doubtful[i]) scan_block(first + i, 1);
      }
    };
    for (int64_t first; !team.stopped() && (first = next.fetch_add(piece)) < m;) {
      for (const int64_t end = std::min(first + piece, m); first < end; first += step) {
        answer(first, std::min(first + step, end));
      }
    }
  });
}

}  // namespace surefoot
