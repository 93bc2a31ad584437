// The scan's loop nest: every tile against every query, under a running threshold.
#pragma once

#include <vector>

#include "pack.h"

namespace surefoot {

// surefoot._protocols.search describes these two.
struct Filter {
  const int32_t* groups = nullptr;  // [tiles][kTileRows], in packed order; null for no filter
  const int32_t* named = nullptr;   // one per query
  bool inside = false;
};

struct Request {
  int64_t k, capacity;
  float caution;
  const float* lower_bounds;  // one per query
  const bool* allowed;        // one per stored row, or null
  Filter filter = {};
};

struct Shortlist {
  std::vector<int64_t> starts, counts;
  std::vector<int32_t> rows;
  std::vector<float> upper_bounds, thresholds;
};

// `visit` lists the tiles in the order to scan them.
Shortlist shortlist(const Kernel&, const Format&, const PackedRows&, const int32_t* visit,
                    const PackedQueries&, const Request&, Team&);

}  // namespace surefoot
