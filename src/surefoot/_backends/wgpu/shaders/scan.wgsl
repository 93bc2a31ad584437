// Step 1. Scores every row against every slot, and keeps each group's maximum and each run's bounds.
//
// A team of BLOCK threads takes one block through one run, a tile at a time; a narrow block leaves
// room for several teams in a workgroup. Each thread sums sixteen rows against four slots in
// registers. The team then swaps maxima, so that each thread finishes the tile for one slot.

@group(0) @binding(1) var<storage> rows: array<vec4<u32>>;   // [tile / shelves][word][16]
@group(0) @binding(2) var<storage> tiles: array<Tile>;
@group(0) @binding(3) var<storage> codes: array<vec4<u32>>;  // [block][word][LANES]
@group(0) @binding(4) var<storage> queries: array<Query>;
@group(0) @binding(5) var<storage, read_write> maxima: array<TileMaxima>;  // [tile][slot]
@group(0) @binding(6) var<storage, read_write> runs: array<Run>;           // [slot][run]

const LANES = BLOCK / 4u;
const TEAMS = THREADS / BLOCK;
const STAGED_WORDS = BLOCK / 4u;  // four loads for each thread

struct FourSums {
    x: Sums,
    y: Sums,
    z: Sums,
    w: Sums,
}

var<workgroup> staged: array<Words, THREADS>;  // [team][word][quarter]
var<workgroup> swapped: array<vec4<Sum>, THREADS>;
var<workgroup> checksum: atomic<u32>;

fn fetch(at: u32) -> Words {
    return Words(rows[at], rows[at + 1u], rows[at + 2u], rows[at + 3u]);
}

fn advance_all(sums: FourSums, own_rows: u32, own_codes: u32, word: u32) -> FourSums {
    let words = staged[own_rows + word * 4u];
    let four = codes[own_codes + word * LANES];
    return FourSums(
        advance(sums.x, words, four.x),
        advance(sums.y, words, four.y),
        advance(sums.z, words, four.z),
        advance(sums.w, words, four.w),
    );
}

fn tile_checksum(tile: Tile) -> u32 {
    let four = bitcast<vec4<u32>>(vec4(tile.step, tile.top, tile.residual, tile.length));
    return total(four + vec4(bitcast<vec2<u32>>(vec2(tile.play, tile.spread)), tile.allowed));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let team = thread / BLOCK;
    let member = thread % BLOCK;
    let lane = member % LANES;
    let quarter = member / LANES;
    let first_run = (params.first + id.y) * TEAMS * params.shelves + params.shelf;
    let run = first_run + team * params.shelves;
    let slot = id.x * BLOCK + member;
    let block_start = params.first_slot + id.x * BLOCK;
    let lane_codes = block_start / 4u * params.words + lane;

    if thread == 0u {
        atomicStore(&checksum, 0u);
    }
    workgroupBarrier();

    var bounds = vec2(NOTHING);
    var digest = 0u;
    var seen = 0u;
    for (var passed = 0u; first_run + passed < params.tiles; passed += params.runs) {
        let present = run + passed < params.tiles;
        let at = select(first_run, run, present) + passed;
        let tile_start = at / params.shelves * params.words * 16u;

        var sums = FourSums();
        for (var start = 0u; start < params.words; start += STAGED_WORDS) {
            let count = min(STAGED_WORDS, params.words - start);
            if start > 0u {
                workgroupBarrier();
            }
            if member < count * 4u {
                let words = fetch(tile_start + start * 16u + member * 4u);
                staged[thread] = words;
                seen += select(0u, total(words.a + words.b + words.c + words.d), present);
            }
            workgroupBarrier();
            let own_rows = team * BLOCK + quarter;
            let own_codes = lane_codes + start * LANES;
            var word = 0u;
            for (; word + 4u <= count; word += 4u) {
                sums = advance_all(sums, own_rows, own_codes, word);
                sums = advance_all(sums, own_rows, own_codes, word + 1u);
                sums = advance_all(sums, own_rows, own_codes, word + 2u);
                sums = advance_all(sums, own_rows, own_codes, word + 3u);
            }
            for (; word < count; word++) {
                sums = advance_all(sums, own_rows, own_codes, word);
            }
        }

        let tile = tiles[at];
        let allowed = select(tile.allowed.x, tile.allowed.y, quarter >= 2u) >> (quarter % 2u * 16u);
        if (allowed & 0xffffu) == 0xffffu {
            swapped[thread] = vec4(highest(sums.x), highest(sums.y), highest(sums.z), highest(sums.w));
        } else {
            // A canary's answer is known for all the rows, so no filter applies to it.
            let own = block_start + lane * 4u;
            swapped[thread] = vec4(
                highest_allowed(sums.x, allowed | queries[own].canary),
                highest_allowed(sums.y, allowed | queries[own + 1u].canary),
                highest_allowed(sums.z, allowed | queries[own + 2u].canary),
                highest_allowed(sums.w, allowed | queries[own + 3u].canary),
            );
        }
        workgroupBarrier();

        if present {
            let query = queries[block_start + member];
            let source = team * BLOCK + member / 4u;
            let part = member % 4u;
            let low = max(swapped[source][part], swapped[source + LANES][part]);
            let high = max(swapped[source + 2u * LANES][part], swapped[source + 3u * LANES][part]);
            let pair = vec2(kept(low, query), kept(high, query));
            maxima[at * params.slots + slot] = joined(pair);
            bounds = max(bounds, group_bounds(pair.x, query, tile));
            bounds = max(bounds, group_bounds(pair.y, query, tile));
            digest += tile_digest(at, pair);
            seen += select(0u, tile_checksum(tile), member == 0u);
        }
    }

    // A canary also answers for every word that its workgroup read.
    atomicAdd(&checksum, seen);
    workgroupBarrier();
    if team == 0u {
        digest += atomicLoad(&checksum) & queries[block_start + member].canary;
    }
    let place = slot * params.runs + run;
    var found = Run(bounds.x, bounds.y, digest, 0u);
    found.seal = run_seal(place, found);
    runs[place] = found;
}
