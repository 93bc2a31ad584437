// Python bindings of the k-d tree.
#include "../small_calls.h"
#include "module.h"
#include "tree.h"

namespace surefoot {
namespace {

using TreeArrays = std::tuple<Array<double>, Array<int32_t>, Array<double>>;
using RequestArrays = std::tuple<Array<const double>, int64_t, std::optional<Array<const bool>>,
                                 std::optional<FilterArrays>, std::optional<Array<const int32_t>>>;

Tree tree_of(const TreeArrays& arrays, int measure, int64_t dims) {
  const auto& [leaves, positions, nodes] = arrays;
  require(dims <= kMostTreeDims && positions.size(), "no tree has this shape");
  Tree tree{int64_t(positions.size()), int(dims), Measure(measure), nullptr,
            positions.data(),          nullptr};
  tree.leaves = sized(leaves, tree.leaf_count() * tree.leaf_size());
  tree.nodes = sized(nodes, tree_levels(tree.count).back() * tree.node_size());
  return tree;
}

TreeRequest request_of(const RequestArrays& arrays, const Tree& tree, int64_t queries) {
  const int64_t rows = tree.count;
  const auto& [limits, most_rows, allowed, filter, summaries] = arrays;
  TreeRequest request{
      sized(limits, queries), most_rows, allowed ? sized(*allowed, rows) : nullptr, {}};
  if (filter) {
    const auto& [groups, named, inside] = *filter;
    request.filter = {sized(groups, rows), sized(named, queries), inside};
  }
  if (summaries) request.summaries = sized(*summaries, tree_levels(rows).back() * kFanout);
  return request;
}

nb::tuple tree_shapes(int64_t rows, int64_t dims) {
  return nb::make_tuple(nb::make_tuple(ceil_div(rows, kLeafRows), dims + 1, kLeafRows),
                        nb::make_tuple(tree_levels(rows).back(), 2 * dims + 1, kFanout));
}

void bind_build(const Kernel& kernel, int measure, TreeArrays arrays, nb::handle rows,
                Array<const int64_t> ids, int threads) {
  const Borrowed borrowed(rows);
  const Matrix x = borrowed.matrix();
  const Tree tree = tree_of(arrays, measure, x.dims);
  require(x.rows == tree.count, "wrong shape");
  const Stored stored{x, sized(ids, x.rows), tree.measure};
  released(threads, [&](Team& team) { build_tree(kernel, stored, tree, team); });
}

void bind_summarize(int measure, TreeArrays arrays, int64_t dims,
                    std::optional<Array<const bool>> allowed,
                    std::optional<Array<const int32_t>> groups, Array<int32_t> out, int threads) {
  const Tree tree = tree_of(arrays, measure, dims);
  released(threads, [&](Team& team) {
    summarize(tree, allowed ? sized(*allowed, tree.count) : nullptr,
              groups ? sized(*groups, tree.count) : nullptr,
              sized(out, tree_levels(tree.count).back() * kFanout), team);
  });
}

int64_t bind_nearest(const Kernel& kernel, int measure, TreeArrays arrays, nb::handle queries,
                     RequestArrays wanted, Array<bool> settled, int64_t k, Array<double> keys,
                     Array<int64_t> ids, int threads) {
  const Borrowed borrowed(queries);
  const Matrix q = borrowed.matrix();
  require(k > 0, "wrong shape");
  const Tree tree = tree_of(arrays, measure, q.dims);
  const TreeRequest request = request_of(wanted, tree, q.rows);
  const Table table{sized(keys, q.rows * k), sized(ids, q.rows * k)};
  int64_t read = 0;
  released(threads, [&](Team& team) {
    tree_nearest(kernel, tree, q, request, k, table, sized(settled, q.rows), read, team);
  });
  return read;
}

// (keys, ids, rows read), or None if there are more pairs than `room`.
nb::object bind_within(const Kernel& kernel, int measure, TreeArrays arrays, nb::handle queries,
                       RequestArrays wanted, Array<bool> settled, int64_t room,
                       Array<int64_t> counts, int threads) {
  const Borrowed borrowed(queries);
  const Matrix q = borrowed.matrix();
  const Tree tree = tree_of(arrays, measure, q.dims);
  const TreeRequest request = request_of(wanted, tree, q.rows);
  int64_t read = 0;
  const TreeMatches matches = released(threads, [&](Team& team) {
    return TreeMatches(kernel, tree, q, request, room, sized(counts, q.rows),
                       sized(settled, q.rows), read, team);
  });
  if (matches.total() > room) return nb::none();
  // NumPy asks for huge pages, which makes a large answer far quicker to write.
  const nb::object empty = nb::module_::import_("numpy").attr("empty");
  const nb::object keys = empty(matches.total()), ids = empty(matches.total(), "int64");
  const Table table{nb::cast<Array<double>>(keys).data(), nb::cast<Array<int64_t>>(ids).data()};
  released(threads, [&](Team& team) { matches.write(counts.data(), table, team); });
  return nb::make_tuple(keys, ids, read);
}

class TreeShortcut {
 public:
  TreeShortcut(const Kernel& kernel, int measure, TreeArrays arrays, int64_t dims, double smallest,
               double largest)
      : arrays_(arrays),
        tree_(tree_of(arrays, measure, dims)),
        calls_{kernel, tree_.count, dims, kMostQueries, smallest, largest} {}

  // (keys, ids, the share of the rows read), or None.
  nb::object search(nb::handle queries, nb::int_ wanted) const {
    return calls_.serve(
        queries, wanted, [this](const Matrix& q, int64_t k, Team& team) -> nb::object {
          if (q.rows * k > kMostPairs) return nb::none();
          const std::vector<double> limits(q.rows, INFINITY);
          std::vector<double> keys(q.rows * k);
          std::vector<int64_t> ids(q.rows * k);
          bool settled[kMostQueries];
          int64_t read = 0;
          tree_nearest(calls_.kernel, tree_, q, {limits.data(), kMostRows / q.rows, nullptr, {}}, k,
                       {keys.data(), ids.data()}, settled, read, team);
          if (std::count(settled, settled + q.rows, false)) return nb::none();
          const size_t m = size_t(q.rows);
          return nb::make_tuple(to_numpy(keys, {m, size_t(k)}), to_numpy(ids, {m, size_t(k)}),
                                double(read) / double(q.rows * tree_.count));
        });
  }

 private:
  // Python's lock is held, and only one thread works.
  static constexpr int64_t kMostQueries = 64, kMostPairs = 2048, kMostRows = 1 << 16;

  const TreeArrays arrays_;
  const Tree tree_;
  const SmallCalls calls_;
};

}  // namespace

void bind_tree(nb::module_& module) {
  module.def("tree_shapes", tree_shapes);
  module.def("build_tree", bind_build);
  module.def("summarize_tree", bind_summarize);
  module.def("tree_nearest", bind_nearest);
  module.def("tree_within", bind_within);
  nb::class_<TreeShortcut>(module, "TreeShortcut")
      .def(nb::init<const Kernel&, int, TreeArrays, int64_t, double, double>())
      .def("search", &TreeShortcut::search);
}

}  // namespace surefoot
