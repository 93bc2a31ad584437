// Step 1. Scores every row against every slot, and keeps each group's maximum and each run's bounds.
//
// A team of BLOCK threads takes one block through one run, a tile at a time; a narrow block leaves
// room for several teams in a workgroup. Each thread sums sixteen rows against four slots in
// registers. The team then swaps maxima, so that each thread finishes the tile for one slot.

@group(0) @binding(1) var<storage> rows: array<vec4<u32>>;   // [tile / stripes][word][16]
@group(0) @binding(2) var<storage> tiles: array<Tile>;
@group(0) @binding(3) var<storage> codes: array<vec4<u32>>;  // [block][word][LANES]
@group(0) @binding(4) var<storage> queries: array<Query>;
@group(0) @binding(5) var<storage, read_write> maxima: array<TileMaxima>;  // [tile][slot]
@group(0) @binding(6) var<storage, read_write> runs: array<Run>;           // [slot][run]

const LANES = BLOCK / 4u;
const TEAMS = THREADS / BLOCK;
const STAGED_WORDS = BLOCK / 4u;  // four loads for each thread
const NEXT_WORD = vec2(4u, LANES);

struct FourSums {
    x: Sums,
    y: Sums,
    z: Sums,
    w: Sums,
}

var<workgroup> staged: array<Words, THREADS>;  // [team][word][quarter]
var<workgroup> swapped: array<vec4<Sum>, THREADS>;
var<workgroup> checksum: atomic<u32>;

// A team copies `count` words of its tile to `staged`. Returns this thread's share of their sum.
fn stage(thread: u32, start: u32, count: u32) -> u32 {
    let member = thread % BLOCK;
    if member >= count * 4u {
        return 0u;
    }
    let at = start * 16u + member * 4u;
    let words = Words(rows[at], rows[at + 1u], rows[at + 2u], rows[at + 3u]);
    staged[thread] = words;
    return sum_of(words);
}

// `at` is where this thread's next rows are in `staged`, and its next codes in `codes`.
fn one_word(sums: FourSums, at: vec2<u32>) -> FourSums {
    let words = staged[at.x];
    let four = codes[at.y];
    return FourSums(
        advance(sums.x, words, four.x),
        advance(sums.y, words, four.y),
        advance(sums.z, words, four.z),
        advance(sums.w, words, four.w),
    );
}

// NVIDIA adds two dot products to a sum in one instruction, if no branch lies between them: in
// pairs an H100 scans int8 at 85 Top/s, and a word at a time at 56.
fn two_words(sums: FourSums, at: vec2<u32>) -> FourSums {
    return one_word(one_word(sums, at), at + NEXT_WORD);
}

fn tile_checksum(tile: Tile) -> u32 {
    let four = bitcast<vec4<u32>>(vec4(tile.step, tile.max_bias, tile.residual, tile.length));
    let rest = vec4(bitcast<vec2<u32>>(vec2(tile.slack, tile.group_slack)), tile.allowed);
    return total(four + rest) + tile.number;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let word_count = params.words;
    let tile_count = params.tiles;
    let run_count = params.runs;
    let team = thread / BLOCK;
    let member = thread % BLOCK;
    let lane = member % LANES;
    let quarter = member / LANES;
    let first_in_stripe = (params.first + id.y) * TEAMS;
    let first_run = first_in_stripe * params.stripes + params.stripe;
    let run = first_run + team * params.stripes;
    let slot = id.x * BLOCK + member;
    let block_start = params.first_slot + id.x * BLOCK;

    if thread == 0u {
        atomicStore(&checksum, 0u);
    }
    workgroupBarrier();

    // Odd words go first, so that the main loop has whole turns and whole stagings left.
    let first_staged = (params.words - 1u) % STAGED_WORDS + 1u;
    let odd_words = (params.words - 1u) % 4u + 1u;
    let origin = vec2(team * BLOCK + quarter, block_start / 4u * params.words + lane);

    var bounds = vec2(NOTHING);
    var digest = 0u;
    var seen = 0u;
    for (var turn = 0u; first_run + turn * run_count < tile_count; turn++) {
        let present = run + turn * params.runs < params.tiles;
        let at = select(first_run, run, present) + turn * params.runs;
        let number = tiles[at].number;
        let stripe_tile = number / params.stripes;

        var read = stage(thread, stripe_tile * params.words, first_staged);
        workgroupBarrier();
        var sums: FourSums;
        if odd_words % 2u == 1u {
            sums = one_word(FourSums(), origin);
        } else {
            sums = two_words(FourSums(), origin);
        }
        if odd_words > 2u {
            sums = two_words(sums, origin + (odd_words - 2u) * NEXT_WORD);
        }
        var next = origin + odd_words * NEXT_WORD;
        for (var word = odd_words; word < word_count; word += 4u) {
            if (word_count - word) % STAGED_WORDS == 0u {
                workgroupBarrier();
                read += stage(thread, stripe_tile * params.words + word, STAGED_WORDS);
                workgroupBarrier();
                next.x = origin.x;
            }
            sums = two_words(two_words(sums, next), next + 2u * NEXT_WORD);
            next += 4u * NEXT_WORD;
        }

        let own = block_start + lane * 4u;
        let row_labels = labels_of(number * 4u + quarter);
        read += select(0u, sum_of(row_labels), lane == 0u);
        sums.x = only_passing(sums.x, row_labels, queries[own]);
        sums.y = only_passing(sums.y, row_labels, queries[own + 1u]);
        sums.z = only_passing(sums.z, row_labels, queries[own + 2u]);
        sums.w = only_passing(sums.w, row_labels, queries[own + 3u]);

        let tile = tiles[at];
        let allowed = select(tile.allowed.x, tile.allowed.y, quarter >= 2u) >> (quarter % 2u * 16u);
        if (allowed & 0xffffu) == 0xffffu {
            swapped[thread] = vec4(highest(sums.x), highest(sums.y), highest(sums.z), highest(sums.w));
        } else {
            // A canary's answer is known for all the rows, so no mask applies to it.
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
            let pair = vec2(encode_maximum(low, query), encode_maximum(high, query));
            maxima[at * params.slots + slot] = pack_maxima(pair);
            bounds = max(bounds, group_bounds(pair.x, query, tile));
            bounds = max(bounds, group_bounds(pair.y, query, tile));
            digest += tile_digest(number, pair);
            seen += read + select(0u, tile_checksum(tile), member == 0u);
        }
    }

    // A canary's answer includes the checksum of every word that its workgroup read.
    atomicAdd(&checksum, seen);
    workgroupBarrier();
    if team == 0u {
        digest += atomicLoad(&checksum) & queries[block_start + member].canary;
    }
    let place = slot * params.runs + run;
    var found = Run(bounds.x, bounds.y, digest, 0u);
    found.tag = run_tag(place, found);
    runs[place] = found;
}
