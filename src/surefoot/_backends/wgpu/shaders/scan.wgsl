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

var<workgroup> staged: array<Words, THREADS>;  // [team][word][quarter]
var<workgroup> swapped: array<vec4<Sum>, THREADS>;
var<workgroup> checksum: atomic<u32>;

fn fetch(at: u32) -> Words {
    return Words(rows[at], rows[at + 1u], rows[at + 2u], rows[at + 3u]);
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

        var sums0 = Sums();
        var sums1 = Sums();
        var sums2 = Sums();
        var sums3 = Sums();
        var ahead = codes[lane_codes];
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
            for (var word = 0u; word < count; word++) {
                let four = ahead;
                ahead = codes[lane_codes + (start + word + 1u) * LANES];
                let words = staged[team * BLOCK + word * 4u + quarter];
                sums0 = advance(sums0, words, four.x);
                sums1 = advance(sums1, words, four.y);
                sums2 = advance(sums2, words, four.z);
                sums3 = advance(sums3, words, four.w);
            }
        }

        let tile = tiles[at];
        let allowed = select(tile.allowed.x, tile.allowed.y, quarter >= 2u) >> (quarter % 2u * 16u);
        if (allowed & 0xffffu) == 0xffffu {
            swapped[thread] = vec4(highest(sums0), highest(sums1), highest(sums2), highest(sums3));
        } else {
            // A canary's answer is known for all the rows, so no filter applies to it.
            let own = block_start + lane * 4u;
            swapped[thread] = vec4(
                highest_allowed(sums0, allowed | queries[own].canary),
                highest_allowed(sums1, allowed | queries[own + 1u].canary),
                highest_allowed(sums2, allowed | queries[own + 2u].canary),
                highest_allowed(sums3, allowed | queries[own + 3u].canary),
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
