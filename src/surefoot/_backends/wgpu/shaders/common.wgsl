// What the search's kernels share. int8.wgsl or float32.wgsl supplies the arithmetic.
//
// A tile is 64 packed rows, and a group is half of one. Run r holds every `runs`-th of the table's.
// A slot holds a query or a canary, and a block is the slots that one scan workgroup takes.
//
// A loop or branch around a barrier takes its condition from a `let`, never straight from `params`:
// FXC, Direct3D's compiler, can take such a read for one that varies between threads (X3663).
// The `let` must come before any read of that field in varying flow.

// Matches submissions.PARAMS. This and the other Python names here are in gpu_common.
struct Params {
    words: u32,
    tiles: u32,
    runs: u32,
    block: u32,       // slots in a block
    first_slot: u32,  // of those whose maxima the workspace holds
    slots: u32,       // how many they are
    stripes: u32,     // tile t lies in buffer t % stripes
    stripe: u32,      // the buffer that is bound
    first: u32,       // this dispatch's part of the work
    last: u32,
    tasks: u32,
    max_groups: u32,  // the most groups that a query may list
    capacity: u32,    // the most rows
    k: u32,
    nonce: u32,       // fresh each time that the workspace is reused
    caution: f32,
}

// surefoot._protocols.bounds defines the factors of both. Matches rows.TILE and slots.QUERY.
struct Tile {
    step: f32,
    max_bias: f32,
    residual: f32,
    length: f32,
    slack: f32,
    group_slack: f32,
    allowed: vec2<u32>,  // a bit for each row
    number: u32,         // the scan's table may hold only some of the tiles
}

struct Query {
    step: f32,
    length: f32,
    residual: f32,
    shift: u32,   // int8 maxima are kept in units of 2^shift
    least: u32,   // the threshold starts at this key
    canary: u32,  // all ones or zero
    named: u32,   // these two are its filter's, if it has one
    inside: u32,
    slack: f32,   // lowers every lower bound: see surefoot._protocols.pruning.Prefix
}

// Matches rows.GROUP.
struct Group {
    bias: array<vec4<f32>, 8>,
    rows: array<vec4<u32>, 8>,  // their positions in the store
    checksum: u32,
}

// What the scan found for one query in one run.
struct Run {
    upper_bound: u32,
    lower_bound: u32,
    digest: u32,  // of the maxima that it stored
    tag: u32,
}

// A request to re-scan one query's groups. Matches shortlist.TASK.
struct RescanTask {
    slot: u32,
    first: u32,  // where its groups start among all those that are re-scanned
    count: u32,
    threshold: u32,
}

struct Rescanned {
    upper_bounds: array<vec4<u32>, 8>,
    group: u32,
    maximum: u32,  // as the scan kept it
    gap: f32,      // from a row's upper bound down to its lower bound
    tag: u32,
}

@group(0) @binding(0) var<uniform> params: Params;

// Scores are compared as keys, integers in the same order, because a GPU need not keep infinities.
// No score has the key NOTHING.
const NOTHING = 0u;
const SIGN = 0x80000000u;

fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | SIGN, ~bits, bits >= SIGN);
}

fn score_of(key: u32) -> f32 {
    return bitcast<f32>(select(~key, key ^ SIGN, key >= SIGN));
}

fn error_of(query: Query, tile: Tile) -> f32 {
    return query.length * tile.residual + query.residual * tile.length;
}

// The keys of a group's upper bound and lower bound.
fn group_bounds(maximum: u32, query: Query, tile: Tile) -> vec2<u32> {
    if maximum == EMPTY {
        return vec2(NOTHING);
    }
    let gain = query.step * tile.step;
    let error = error_of(query, tile);
    let upper_bound = decode_maximum(maximum, query) * gain + tile.max_bias + error;
    let gap = (1.0 + params.caution) * error + tile.group_slack + encoding_error(query) * gain;
    return vec2(key_of(upper_bound), key_of(upper_bound - gap - query.slack));
}

// One query's sums with sixteen rows. Named fields stay in registers, where an array may not.
struct Sums {
    a: vec4<Sum>,
    b: vec4<Sum>,
    c: vec4<Sum>,
    d: vec4<Sum>,
}

// One word of each of sixteen rows.
struct Words {
    a: vec4<u32>,
    b: vec4<u32>,
    c: vec4<u32>,
    d: vec4<u32>,
}

fn advance(sums: Sums, rows: Words, query: u32) -> Sums {
    return Sums(
        accumulate(sums.a, rows.a, query),
        accumulate(sums.b, rows.b, query),
        accumulate(sums.c, rows.c, query),
        accumulate(sums.d, rows.d, query),
    );
}

fn low_bits(bits: u32) -> vec4<bool> {
    return (vec4(bits) & vec4(1u, 2u, 4u, 8u)) != vec4(0u);
}

fn highest(sums: Sums) -> Sum {
    let four = max(max(sums.a, sums.b), max(sums.c, sums.d));
    return max(max(four.x, four.y), max(four.z, four.w));
}

fn highest_allowed(sums: Sums, allowed: u32) -> Sum {
    return highest(Sums(
        select(vec4(LOWEST), sums.a, low_bits(allowed)),
        select(vec4(LOWEST), sums.b, low_bits(allowed >> 4u)),
        select(vec4(LOWEST), sums.c, low_bits(allowed >> 8u)),
        select(vec4(LOWEST), sums.d, low_bits(allowed >> 12u)),
    ));
}

// Matches checks.fold.
fn fold(digest: u32, word: u32) -> u32 {
    let mixed = (digest ^ word) * 0x9e3779b1u + 0x7f4a7c15u;
    return mixed ^ (mixed >> 15u);
}

fn fold4(digest: u32, words: vec4<u32>) -> u32 {
    return fold(fold(fold(fold(digest, words.x), words.y), words.z), words.w);
}

fn total(words: vec4<u32>) -> u32 {
    return words.x + words.y + words.z + words.w;
}

fn sum_of(words: Words) -> u32 {
    return total(words.a + words.b + words.c + words.d);
}

fn tile_digest(tile: u32, maxima: vec2<u32>) -> u32 {
    return fold(fold(tile, maxima.x), maxima.y);
}

// A tag hashes a record with its position and the nonce, so that a record which was never written,
// is stale or has been overwritten fails its check.
fn run_tag(place: u32, run: Run) -> u32 {
    return fold4(params.nonce, vec4(place, run.upper_bound, run.lower_bound, run.digest));
}

// Where a slot's first word of codes is. The next ones follow `params.block` apart.
fn first_code(slot: u32) -> u32 {
    return slot / params.block * params.block * params.words + slot % params.block;
}
