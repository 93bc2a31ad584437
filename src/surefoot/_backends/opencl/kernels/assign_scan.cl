// k-means' two scans, `list_candidates` if LISTING and otherwise `scan_best`,
// which gpu_common/assigner.py explains. It follows codes.cl and one
// micro-kernel, whose *queries* are k-means' rows and whose *rows* are the centres: see scan.cl.
//
// ACROSS teams of a workgroup take different rows. Those with the same rows share out the tiles.

#define SHARERS (LANES * LANE_QUERIES / BLOCK_QUERIES)
#define TEAM_ROWS (QUERY_BLOCKS * BLOCK_QUERIES)
#define THREADS (TEAMS * LANES)
#define RUNS (TEAMS / ACROSS)
#define CHUNK_STRIDE (TILE * CHUNK_WORDS)
#define PASS (ROW_BLOCKS * LANE_ROWS)
// A bound's last seven bits are replaced by its centre's place in the tile.
#define PLACE_ERROR 0x1p-15f

#ifndef TEAM_ATTRIBUTE
#define TEAM_ATTRIBUTE
#endif
#ifndef LANE
#define LANE (get_local_id(0) % LANES)
#endif

// What one lane knows of one row. When listing, `best` is the threshold and `tile` gathers bits.
typedef struct {
  float best, second;
  int tile;
} Slot;

// A row's step, and its error for each unit of a centre's size.
INLINE float2 row_factors(float4 row, global const int* status) {
  const float error =
      row.y * as_float(status[RESIDUAL_RATIO]) + row.z * as_float(status[LENGTH_RATIO]);
  return (float2)(row.x, error);
}

// Copies the codes of the listed rows from `first` on, as a micro-kernel takes consecutive ones.
kernel WORKGROUP_OF(TILE) void gather_codes(int chunks, global const uint* row_codes,
                                            global const int* status, global const int* uncertified,
                                            int first, global uint* gathered) {
  const int place = get_global_id(0) / (CHUNK_WORDS / 4),
            part = get_global_id(0) % (CHUNK_WORDS / 4);
  if (place >= status[UNCERTIFIED] - first) return;
  global const uint* from = row_codes + code_offset(uncertified[first + place], chunks);
  global uint* to = gathered + code_offset(place, chunks);
  for (int chunk = 0; chunk < chunks; chunk++) {
    ((global uint4*)(to + chunk * CHUNK_STRIDE))[part] =
        ((global const uint4*)(from + chunk * CHUNK_STRIDE))[part];
  }
}

// `scan_best` writes `labels`, `bounds` [row][best, runner-up] and the `list` of doubtful rows.
// `list_candidates` reads that of uncertified rows from `start` on, whose codes are gathered, and
// writes `candidates` [row][tile][group].
kernel TEAM_ATTRIBUTE WORKGROUP_OF(THREADS) void scan_centres(
    int count, int chunks, global const uint* restrict row_codes,
    global const float4* restrict factors, global const uint* restrict centre_codes,
    global const float2* restrict columns, int tiles, global int* status, global int* labels,
    global float2* bounds, global int* list, int start, global uint* restrict candidates) {
  local float2 held[ACROSS * TEAM_ROWS];
  local Slot slots[RUNS][ACROSS * TEAM_ROWS * SHARERS];
  const int lane = LANE;
  const int thread = get_local_id(0), team = thread / LANES, sharer = sharer_of(lane);
  const int first_row = get_global_id(0) / THREADS * (ACROSS * TEAM_ROWS);
  const int own_rows = team % ACROSS * TEAM_ROWS, run = team / ACROSS;
  const int live = (LISTING ? status[UNCERTIFIED] - start : count) - first_row;
  ROLLED for (int i = thread; i < ACROSS * TEAM_ROWS && live > 0; i += THREADS) {
    const int row = LISTING ? list[start + first_row + min(i, live - 1)] : first_row + i;
    const Slot initial = {LISTING ? bounds[row].x : -INFINITY, -INFINITY, 0};
    held[i] = row_factors(factors[row], status);
    EACH(j, RUNS * SHARERS) slots[j / SHARERS][i * SHARERS + j % SHARERS] = initial;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  row_codes += code_offset(first_row + own_rows, chunks);
  if (LISTING) candidates += (size_t)(first_row + own_rows) * tiles * GROUPS;
  global const uint* centres = centre_codes + code_offset(min(run, tiles - 1) * TILE, chunks);
  Rows ahead[ROW_BLOCKS];
  EACH(n, ROW_BLOCKS) ahead[n] = load_rows(centres + n * LANE_ROWS * CHUNK_WORDS, lane);

  ROLLED for (int tile = own_rows < live ? run : tiles; tile < tiles; tile += RUNS) {
    const int next_tile = tile + RUNS < tiles ? tile + RUNS : tile;
    ROLLED for (int first = 0; first < TILE / SHARERS; first += PASS) {
      global const uint* next_pass = first + PASS < TILE / SHARERS
                                         ? centres + PASS * CHUNK_WORDS
                                         : centre_codes + code_offset(next_tile * TILE, chunks);
      Sum sums[ROW_BLOCKS][QUERY_BLOCKS][LANE_QUERIES * LANE_ROWS] = {0};
      ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
        global const uint* next =
            chunk + 1 < chunks ? centres + (chunk + 1) * CHUNK_STRIDE : next_pass;
        global const uint* codes = row_codes + chunk * CHUNK_STRIDE;
        Queries rows[QUERY_BLOCKS];
        EACH(m, QUERY_BLOCKS) rows[m] = load_queries(codes + m * BLOCK_QUERIES * CHUNK_WORDS, lane);
        EACH(n, ROW_BLOCKS) {
          EACH(m, QUERY_BLOCKS) multiply(rows[m], ahead[n], sums[n][m]);
          ahead[n] = load_rows(next + n * LANE_ROWS * CHUNK_WORDS, lane);
        }
      }
      centres = next_pass;

      const int place = sharer * (TILE / SHARERS) + first;
      float2 own[PASS];
      EACH(j, PASS) own[j] = columns[tile * TILE + place + j];
      EACH(m, QUERY_BLOCKS)
        EACH(i, LANE_QUERIES) {
          const int row = query_of(lane) + m * BLOCK_QUERIES + i * (BLOCK_QUERIES / LANE_QUERIES);
          const float2 factor = held[own_rows + row];
          local Slot* slot = slots[run] + (own_rows + row) * SHARERS + sharer;
          const float before = slot->best;
          float best = before, second = slot->second;
          uint bits = 0;
          EACH(j, PASS) {
            const float raw = sums[j / LANE_ROWS][m][i * LANE_ROWS + j % LANE_ROWS];
            const float upper = (raw * factor.x + factor.y) * own[j].x + own[j].y;
            const float marked = as_float((as_int(upper) & -TILE) | (place + j));
            bits |= upper >= before ? 1u << j : 0;
            second = fmax(second, fmin(best, marked));
            best = fmax(best, marked);
          }
          if (LISTING) {
            slot->tile = bits = bits << first % GROUP | (first % GROUP ? slot->tile : 0);
            if ((first + PASS) % GROUP == 0) {
              candidates[((size_t)row * tiles + tile) * GROUPS + place / GROUP] = bits;
            }
          } else {
            slot->best = best;
            slot->second = second;
            if (best > before) slot->tile = tile;
          }
        }
    }
  }
  if (LISTING) return;

  barrier(CLK_LOCAL_MEM_FENCE);
  ROLLED for (int i = thread; i < min(ACROSS * TEAM_ROWS, live); i += THREADS) {
    float top = -INFINITY, after = -INFINITY;
    int label = 0;
    EACH(j, RUNS * SHARERS) {
      const Slot slot = slots[j / SHARERS][i * SHARERS + j % SHARERS];
      after = fmax(fmax(after, slot.second), fmin(top, slot.best));
      if (slot.best > top) label = slot.tile * TILE + (as_int(slot.best) & (TILE - 1));
      top = fmax(top, slot.best);
    }
    const int row = first_row + i;
    const float size = columns[label].x, longest = size * as_float(status[LENGTH_RATIO]);
    const float length = factors[row].y, margin = 4 * MARGIN;
    // The bias's margin, and far more than the formula's own rounding and underflow.
    const float slack =
        margin * (longest * longest + length * length) + (4 * CHUNK_WORDS * chunks + 16) * TINY;
    const float lower = top - fabs(top) * PLACE_ERROR - (2 + margin) * size * held[i].y - slack;
    after += fabs(after) * PLACE_ERROR + TINY;
    labels[row] = label;
    bounds[row] = (float2)(top + fabs(top) * PLACE_ERROR + TINY, after);
    if (!(lower > after && top < HUGE_BOUND / 2)) {
      list[atomic_inc(status + DOUBTFUL)] = row;
    }
  }
}
