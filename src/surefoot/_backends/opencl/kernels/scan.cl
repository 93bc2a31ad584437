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
//   query_of(lane, i)         the query of the lane's i-th row of sums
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

#ifndef TEAM_ATTRIBUTE
#define TEAM_ATTRIBUTE
#endif
#ifndef LANE
#define LANE (get_local_id(0) % LANES)
#endif

#if INTEGER
// The sum of a row that is not allowed starts here. No other sum comes within half of it.
#define EXCLUDED (-(1 << 30))
#define LOWEST INT_MIN
#else
#define LOWEST (-INFINITY)
#endif

// Writes `maxima` [tile][query][GROUPS], and to `run_bounds` [query][run] the run's highest upper
// and lower bound, `ordered`. In int8 the highest bias stands for each row's own.
//
// `allowed` has a bit for each row. `across` teams of a workgroup take the same run, and share its
// rows through the cache. With HELD_CHUNKS, which is then `chunks`, queries stay in registers.
kernel TEAM_ATTRIBUTE WORKGROUP_OF(THREADS) void scan(
    global const uint* restrict query_codes, global const float4* restrict query_factors,
    global const uint* restrict row_codes, global const Factors* restrict row_factors,
    global const float* restrict biases, global const uint* restrict allowed,
    global Maximum* restrict maxima, global uint2* restrict run_bounds, int queries, int tile_count,
    int runs, int chunks, int shift, float error_weight, int across) {
  local uint team_bounds[TEAMS][TEAM_QUERIES][2];
  const int lane = LANE;
  const int team = get_local_id(0) / LANES, workgroup = get_global_id(0) / THREADS;
  const int columns = (queries - 1) / (across * TEAM_QUERIES) + 1;
  const int first_query = (workgroup % columns * across + team % across) * TEAM_QUERIES;
  const int run = workgroup / columns * (TEAMS / across) + team / across;
  const bool idle = first_query >= queries || run >= runs;

  for (int i = lane; i < TEAM_QUERIES; i += LANES) {
    team_bounds[team][i][0] = team_bounds[team][i][1] = 0;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  query_codes += code_offset(idle ? 0 : first_query, chunks);
#if HELD_CHUNKS
  Queries held[HELD_CHUNKS][QUERY_BLOCKS];
  EACH(chunk, HELD_CHUNKS)
    EACH(m, QUERY_BLOCKS) {
      const int start = chunk * CHUNK_STRIDE + m * BLOCK_QUERIES * CHUNK_WORDS;
      held[chunk][m] = load_queries(query_codes + start, lane);
    }
#endif
  float2 highest[QUERY_BLOCKS][LANE_QUERIES];
  EACH(m, QUERY_BLOCKS)
    EACH(i, LANE_QUERIES) highest[m][i] = -INFINITY;

  for (int tile = idle ? tile_count : run; tile < tile_count; tile += runs) {
    for (int part = 0; part < GROUPS / SHARERS; part++) {
      const int group = sharer_of(lane) * (GROUPS / SHARERS) + part;
      const Factors factors = row_factors[(tile * GROUPS + group) / (HALF_TILE / GROUP)];
      const uint mask = allowed[tile * GROUPS + group];
      Sum best[QUERY_BLOCKS][LANE_QUERIES];
      EACH(m, QUERY_BLOCKS)
        EACH(i, LANE_QUERIES) best[m][i] = LOWEST;

#if HELD_CHUNKS
      UNROLL
#else
      _Pragma("unroll 1")
#endif
      for (int first = 0; first < GROUP; first += ROW_BLOCKS * LANE_ROWS) {
        global const uint* rows = row_codes + code_offset(tile * TILE, chunks);
        rows += (part * GROUP + first) * CHUNK_WORDS;
        Sum sums[ROW_BLOCKS][QUERY_BLOCKS][LANE_QUERIES * LANE_ROWS];
        EACH(n, ROW_BLOCKS)
          EACH(j, LANE_ROWS) {
#if INTEGER
            const Sum start = (mask >> (first + n * LANE_ROWS + j) & 1) ? 0 : EXCLUDED;
#else
            const Sum start = 0;
#endif
            EACH(m, QUERY_BLOCKS)
              EACH(i, LANE_QUERIES) sums[n][m][i * LANE_ROWS + j] = start;
          }

#if HELD_CHUNKS
        EACH(chunk, HELD_CHUNKS) {
          const Queries* block = held[chunk];
#else
        for (int chunk = 0; chunk < chunks; chunk++) {
          Queries block[QUERY_BLOCKS];
          EACH(m, QUERY_BLOCKS) {
            const int start = chunk * CHUNK_STRIDE + m * BLOCK_QUERIES * CHUNK_WORDS;
            block[m] = load_queries(query_codes + start, lane);
          }
#endif
          EACH(n, ROW_BLOCKS) {
            const int start = chunk * CHUNK_STRIDE + n * LANE_ROWS * CHUNK_WORDS;
            const Rows loaded = load_rows(rows + start, lane);
            EACH(m, QUERY_BLOCKS) multiply(block[m], loaded, sums[n][m]);
          }
        }

        EACH(n, ROW_BLOCKS)
          EACH(j, LANE_ROWS) {
#if INTEGER
            const Sum bias = 0;
#else
            const int member = first + n * LANE_ROWS + j;
            const Sum bias =
                (mask >> member & 1) ? biases[tile * TILE + group * GROUP + member] : LOWEST;
#endif
            EACH(m, QUERY_BLOCKS)
              EACH(i, LANE_QUERIES) {
                const Sum value = sums[n][m][i * LANE_ROWS + j] + bias;
                best[m][i] = value > best[m][i] ? value : best[m][i];
              }
          }
      }

      global Maximum* out = maxima + ((size_t)tile * queries + first_query) * GROUPS + group;
      EACH(m, QUERY_BLOCKS)
        EACH(i, LANE_QUERIES) {
          const int own = m * BLOCK_QUERIES + query_of(lane, i);
          const float4 query = query_factors[first_query + own];
          const float error = error_of(query, factors);
#if INTEGER
          const float gain = query.x * factors.step, slack = factors.group_slack;
          const float upper = mask ? best[m][i] * gain + (error + factors.max_bias) : -INFINITY;
          const Maximum stored = mask ? (best[m][i] + (1 << shift) - 1) >> shift : SHRT_MIN;
#else
          const float upper = best[m][i] + error, slack = factors.slack;
          const Maximum stored = upper;
#endif
          if (first_query + own < queries) out[own * GROUPS] = stored;
          highest[m][i] =
              fmax(highest[m][i], (float2)(upper, upper - (error_weight * error + slack)));
        }
    }
  }

  EACH(m, QUERY_BLOCKS)
    EACH(i, LANE_QUERIES) {
      local uint* bounds = team_bounds[team][m * BLOCK_QUERIES + query_of(lane, i)];
      atomic_max(bounds, ordered(highest[m][i].x));
      atomic_max(bounds + 1, ordered(highest[m][i].y));
    }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = lane; i < TEAM_QUERIES && first_query + i < queries && !idle; i += LANES) {
    run_bounds[(size_t)(first_query + i) * runs + run] = vload2(0, team_bounds[team][i]);
  }
}
