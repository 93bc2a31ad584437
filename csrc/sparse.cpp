#include "sparse.h"

#include "best.h"
#include "split.h"

namespace surefoot {
namespace {

constexpr int64_t kPieceRows = 256;
// A column's number is its partial sum, above these bits, and then its place in that sum.
constexpr int kPlaceBits = 27;
constexpr int32_t kSentinel = kPartials << kPlaceBits;

// Calls visit(number, column) for each column, in the order of their numbers.
template <class Visit>
void each_column(int64_t dims, Visit visit) {
  for (int32_t partial = 0; partial < kPartials; ++partial) {
    int32_t number = partial << kPlaceBits;
    for (int64_t column = partial; column < dims; column += kPartials) visit(number++, column);
  }
}

// Up to kSparseQueries queries, transposed, in the columns where any of them is not zero.
struct QueryColumns {
  std::vector<int32_t> columns;  // ends with a sentinel
  std::vector<double> values;    // [columns][kSparseQueries]; zeros at the sentinel
  bool zero[kSparseQueries] = {};

  QueryColumns(const Kernel& kernel, const Matrix& queries, bool unit, int64_t first, int count) {
    const int64_t padded = queries.padded();
    std::vector<double> widened(count * padded);
    std::vector<char> used(padded);
    for (int i = 0; i < count; ++i) {
      zero[i] = !kernel.load(queries, first + i, unit, &widened[i * padded]);
      for (int64_t j = 0; j < padded; ++j) used[j] |= widened[i * padded + j] != 0;
    }
    each_column(queries.dims, [&](int32_t number, int64_t column) {
      if (!used[column]) return;
      columns.push_back(number);
      for (int i = 0; i < kSparseQueries; ++i) {
        values.push_back(i < count ? widened[i * padded + column] : 0);
      }
    });
    columns.push_back(kSentinel);
    values.resize(columns.size() * kSparseQueries);
  }

  // The terms between these queries and a row, ending with one at the sentinel.
  void merge(const int32_t* row_columns, const double* row_values, SparseTerm* out) const {
    const int32_t* const mine = columns.data();
    const double* const queries = values.data();
    const size_t last = columns.size() - 1;
    for (size_t i = 0, j = 0;; ++out) {
      const int32_t number = std::min(mine[i], row_columns[j]);
      const bool in_queries = mine[i] == number, in_row = row_columns[j] == number;
      // Products, so that the compiler makes no branch of a choice that is random.
      *out = {queries + (last - in_queries * (last - i)) * kSparseQueries, in_row * row_values[j],
              number >> kPlaceBits};
      if (number == kSentinel) return;
      i += in_queries, j += in_row;
    }
  }
};

}  // namespace

SparseRows::SparseRows(const Kernel& kernel, const Matrix& rows, Measure measure, Team& team)
    : kernel_(kernel),
      measure_(measure),
      count_(rows.rows),
      dims_(rows.dims),
      pieces_(ceil_div(count_, kPieceRows)) {
  team.run(int64_t(pieces_.size()), [&](int64_t task) {
    Piece& piece = pieces_[task];
    std::vector<double> row(rows.padded());
    for (int64_t i = task * kPieceRows; i < std::min(count_, (task + 1) * kPieceRows); ++i) {
      kernel.load(rows, i, measure == Measure::kChord, row.data());
      piece.starts.push_back(int64_t(piece.columns.size()));
      each_column(dims_, [&](int32_t number, int64_t column) {
        if (row[column] == 0) return;
        piece.columns.push_back(number);
        piece.values.push_back(row[column]);
      });
      piece.columns.push_back(kSentinel);
      piece.values.push_back(0);
    }
    piece.columns.shrink_to_fit();
    piece.values.shrink_to_fit();
  });
}

Ranked SparseRows::compare(const int64_t* ids, const Matrix& queries, const bool* allowed,
                           Wanted wanted, Team& team) const {
  const int64_t m = queries.rows, blocks = ceil_div(m, kSparseQueries);
  const int64_t most_slices =
      count_ / std::max(kPieceRows, 2 * std::min(wanted.k, int64_t{1} << 10));
  const int64_t slices =
      std::max<int64_t>(1, std::min(team.threads() / std::max<int64_t>(blocks, 1), most_slices));
  const bool unit = measure_ == Measure::kChord;
  std::vector<Best> best(m * slices, Best(wanted));
  team.run(blocks * slices, [&](int64_t task) {
    const int64_t first = task % blocks * kSparseQueries, slice = task / blocks;
    const int size = int(std::min<int64_t>(kSparseQueries, m - first));
    const QueryColumns block(kernel_, queries, unit, first, size);
    std::vector<SparseTerm> terms(dims_ + 1);
    Best* const mine = best.data() + slice * m + first;
    const int64_t end = part_start(count_, slices, slice + 1);
    for (int64_t row = part_start(count_, slices, slice); row < end; ++row) {
      if (row % kPieceRows == 0 && team.stopped()) return;
      if (allowed && !allowed[row]) continue;
      const Piece& piece = pieces_[row / kPieceRows];
      const int64_t start = piece.starts[row % kPieceRows];
      block.merge(&piece.columns[start], &piece.values[start], terms.data());
      double keys[kSparseQueries];
      kernel_.sparse_keys(measure_, terms.data(), keys);
      const bool zero = piece.columns[start] == kSentinel;
      for (int i = 0; i < size; ++i) {
        const double key = unit && (zero || block.zero[i]) ? kZeroVectorKey : keys[i];
        if (key <= mine[i].worst_key()) mine[i].add({key, ids[row]});
      }
    }
    for (int i = 0; i < size && slices == 1; ++i) mine[i].finish();
  });
  return collect(best, m, team);
}

}  // namespace surefoot
