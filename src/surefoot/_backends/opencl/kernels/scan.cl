// The scan: a matrix product that keeps only maxima. It follows codes.cl and one micro-kernel.
//
// A *team* is LANES threads that run one matrix instruction together. It takes QUERY_BLOCKS blocks
// of queries through one *run*, which is every `runs`-th tile: rows sorted by length put a query's
// neighbours in adjacent tiles, and the stride spreads them over different runs.
//
// A micro-kernel multiplies one chunk of a block of queries by one chunk of a block of rows. It is
// given LANES and BLOCK_QUERIES, and defines:
//
//   LANE_QUERIES, LANE_ROWS   a lane's sums are [LANE_QUERIES][LANE_ROWS]
//   query_of(lane)            its first query; the others follow BLOCK_QUERIES / LANE_QUERIES apart
//   sharer_of(lane)           which it is of the SHARERS lanes that have the same queries
//   load_queries(codes, lane) the lane's part of BLOCK_QUERIES consecutive queries
//   load_rows(codes, lane)    its part of a block: for each sharer s, LANE_ROWS consecutive rows
//                             that begin at row s * TILE / SHARERS
//   multiply(queries, rows, sums)
//
// So a lane meets whole groups, and their maxima need no exchange between lanes. A sum does not
// depend on the order of its terms, so a lane may load any bytes of a chunk for any step, as long
// as queries and rows agree.

#define SHARERS (LANES * LANE_QUERIES / BLOCK_QUERIES)
#define TEAM_QUERIES (QUERY_BLOCKS * BLOCK_QUERIES)
#define THREADS (TEAMS * LANES)
#define CHUNK_STRIDE (TILE * CHUNK_WORDS)

// A *pass* takes so many rows of each sharer's through every chunk.
#define PASS (ROW_BLOCKS * LANE_ROWS)
#define CHUNKS_AT_ONCE (HELD_CHUNKS ? HELD_CHUNKS : 1)

#ifndef TEAM_ATTRIBUTE
#define TEAM_ATTRIBUTE
#endif
#ifndef LANE
#define LANE (get_local_id(0) % LANES)
#endif

#if INTEGER
// Added to the sum of a row that is not allowed. No other sum comes within half of it.
#define EXCLUDED (-(1 << 30))
#else
#define EXCLUDED (-INFINITY)
#endif

// What a team knows of a query. Registers are too scarce for it.
typedef struct {
  float4 factors;
  uint upper, lower;
} Slot;

INLINE Queries query_block(global const uint* codes, int chunk, int block, int lane) {
  return load_queries(codes + chunk * CHUNK_STRIDE + block * BLOCK_QUERIES * CHUNK_WORDS, lane);
}

INLINE Rows row_block(global const uint* codes, int chunk, int block, int lane) {
  return load_rows(codes + chunk * CHUNK_STRIDE + block * LANE_ROWS * CHUNK_WORDS, lane);
}

// Raises the run's bounds by those of one group, and returns what is stored of it.
INLINE Maximum finish_group(Sum best, bool any_allowed, Factors factors, int shift,
                            float error_weight, local Slot* slot) {
  const float4 query = slot->factors;
  const float error = error_of(query, factors);
#if INTEGER
  const float gain = query.x * factors.step, slack = factors.group_slack;
  const float upper = any_allowed ? best * gain + (error + factors.max_bias) : -INFINITY;
  const Maximum stored = any_allowed ? (best + (1 << shift) - 1) >> shift : SHRT_MIN;
#else
  const float upper = best + error, slack = factors.slack;
  const Maximum stored = upper;
#endif
  atomic_max(&slot->upper, ordered(upper));
  atomic_max(&slot->lower, ordered(upper - (error_weight * error + slack)));
  return stored;
}

// Writes `maxima` [entry][query][GROUPS], and to `run_bounds` [query][run] the run's highest upper
// and lower bound, `ordered`. In int8 the highest bias stands for each row's own.
//
// `allowed` has a bit for each row. `across` teams of a workgroup take the same run, and share its
// rows through the cache. With HELD_CHUNKS, which is then `chunks`, queries stay in registers.
kernel TEAM_ATTRIBUTE WORKGROUP_OF(THREADS) void scan(
    global const uint* restrict query_codes, global const float4* restrict query_factors,
    global const uint* restrict row_codes, global const Factors* restrict row_factors,
    global const float* restrict biases, global const uint* restrict allowed,
    global Maximum* restrict maxima, global uint2* restrict run_bounds, int queries, int tile_count,
    int runs, int chunks, int shift, float error_weight,
    int across FILTER_PARAMETERS LIST_PARAMETERS) {
  local Slot slots[TEAMS][TEAM_QUERIES];
  const int lane = LANE;
  const int team = get_local_id(0) / LANES, workgroup = get_global_id(0) / THREADS;
  const int columns = (queries - 1) / (across * TEAM_QUERIES) + 1;
  const int first_query = (workgroup % columns * across + team % across) * TEAM_QUERIES;
  const int run = workgroup / columns * (TEAMS / across) + team / across;
  const int own_queries = run < runs ? min(queries - first_query, TEAM_QUERIES) : 0;
  const Entries entries = ENTRIES_OF(LISTED ? min(first_query, queries - 1) : first_query);
  const bool idle = own_queries <= 0 || (LISTED && run >= entries.count);

  ROLLED for (int i = lane; i < TEAM_QUERIES; i += LANES) {
    slots[team][i].factors = i < own_queries ? query_factors[first_query + i] : 0;
    slots[team][i].upper = slots[team][i].lower = 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  query_codes += code_offset(idle ? 0 : first_query, chunks);
  global const uint* rows =
      row_codes + code_offset(idle ? 0 : TILE_OF(entries, run) * TILE, chunks);
  // Rows are loaded a step ahead of their use, or each load would hold up the matrix unit.
  Rows ahead[CHUNKS_AT_ONCE][ROW_BLOCKS];
  Queries held[CHUNKS_AT_ONCE][QUERY_BLOCKS];
  EACH(c, CHUNKS_AT_ONCE) {
    EACH(n, ROW_BLOCKS) ahead[c][n] = row_block(rows, c, n, lane);
    EACH(m, QUERY_BLOCKS) held[c][m] = query_block(query_codes, c, m, lane);
  }

#if FILTERED
  int own_labels[QUERY_BLOCKS][LANE_QUERIES];
  EACH(m, QUERY_BLOCKS)
    EACH(i, LANE_QUERIES) {
      const int later = m * BLOCK_QUERIES + i * (BLOCK_QUERIES / LANE_QUERIES);
      own_labels[m][i] = named[min(first_query + query_of(lane) + later, queries - 1)];
    }
#endif

  ROLLED for (int entry = idle ? entries.count : run; entry < entries.count; entry += runs) {
    const int tile = TILE_OF(entries, entry);
    const int next_tile = TILE_OF(entries, entry + runs < entries.count ? entry + runs : entry);
    ROLLED for (int part = 0; part < GROUPS / SHARERS; part++) {
      const int group = tile * GROUPS + sharer_of(lane) * (GROUPS / SHARERS) + part;
      const Factors factors = row_factors[group / (HALF_TILE / GROUP)];
      const uint mask = allowed[group];
      Sum best[QUERY_BLOCKS][LANE_QUERIES];
      EACH(m, QUERY_BLOCKS)
        EACH(i, LANE_QUERIES) best[m][i] = EXCLUDED;

      ROLLED for (int first = 0; first < GROUP; first += PASS) {
        global const uint* next_pass = part * GROUP + first + PASS < TILE / SHARERS
                                           ? rows + PASS * CHUNK_WORDS
                                           : row_codes + code_offset(next_tile * TILE, chunks);
        Sum sums[ROW_BLOCKS][QUERY_BLOCKS][LANE_QUERIES * LANE_ROWS] = {0};
        const int steps = HELD_CHUNKS ? 1 : chunks;
        ROLLED for (int step = 0; step < steps; step++) {
          global const uint* next = step + 1 < steps ? rows + (step + 1) * CHUNK_STRIDE : next_pass;
#if !HELD_CHUNKS
          EACH(m, QUERY_BLOCKS) held[0][m] = query_block(query_codes, step, m, lane);
#endif
          EACH(n, ROW_BLOCKS)
            EACH(c, CHUNKS_AT_ONCE) {
              EACH(m, QUERY_BLOCKS) multiply(held[c][m], ahead[c][n], sums[n][m]);
              ahead[c][n] = row_block(next, c, n, lane);
            }
        }
        rows = next_pass;

        EACH(n, ROW_BLOCKS)
          EACH(j, LANE_ROWS) {
            const int member = n * LANE_ROWS + j;
            const Sum own_bias = INTEGER ? 0 : biases[group * GROUP + first + member];
            const Sum bias = (mask >> first >> member & 1) ? own_bias : EXCLUDED;
            EACH(m, QUERY_BLOCKS)
              EACH(i, LANE_QUERIES) {
                const Sum value = sums[n][m][i * LANE_ROWS + j] + bias;
                const Sum higher = value > best[m][i] ? value : best[m][i];
                if (PASSES(labels[group * GROUP + first + member], own_labels[m][i])) {
                  best[m][i] = higher;
                }
              }
          }
      }

      const int lane_query = query_of(lane);
      global Maximum* out = maxima + (MAXIMA_OF(entries, entry) + lane_query) * GROUPS;
      EACH(m, QUERY_BLOCKS)
        EACH(i, LANE_QUERIES) {
          const int later = m * BLOCK_QUERIES + i * (BLOCK_QUERIES / LANE_QUERIES);
          local Slot* slot = slots[team] + lane_query + later;
          const bool some = FILTERED ? best[m][i] > EXCLUDED / 2 : mask != 0;
          const Maximum stored = finish_group(best[m][i], some, factors, shift, error_weight, slot);
          if (lane_query + later < own_queries) out[later * GROUPS + group % GROUPS] = stored;
        }
    }
  }

  barrier(CLK_LOCAL_MEM_FENCE);
  ROLLED for (int i = lane; i < own_queries; i += LANES) {
    const Slot slot = slots[team][i];
    run_bounds[(size_t)(first_query + i) * runs + run] = (uint2)(slot.upper, slot.lower);
  }
}
