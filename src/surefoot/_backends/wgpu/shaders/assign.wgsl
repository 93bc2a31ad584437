// k-means' scan. For each of its rows, finds the four centres with the highest upper bounds.
//
// The centres are packed as a store's rows are, and k-means' rows as queries. A workgroup takes 64
// rows through the tiles from `first` to `last`. Each thread sums four rows against sixteen centres.

// Matches assigner.RECORD.
struct Record {
    bounds: vec4<f32>,  // descending
    // The packed positions of the first three. Then a tag: the nonce, the row and how many tiles it
    // has met, added up.
    centres: vec4<u32>,
}

struct Top {
    bounds: vec4<f32>,
    centres: vec3<u32>,
}

@group(0) @binding(1) var<storage> centres: array<Words>;         // [tile][word][quarter]
@group(0) @binding(2) var<storage> biases: array<vec4<f32>>;      // [tile][16]
@group(0) @binding(3) var<storage> tiles: array<vec4<f32>>;       // step, residual, length, unused
@group(0) @binding(4) var<storage> codes: array<vec4<u32>>;       // [block][word][16]
@group(0) @binding(5) var<storage> factors: array<vec4<f32>>;     // step, length, residual, unused
@group(0) @binding(6) var<storage, read_write> records: array<Record>;

const NO_BOUND = -0x1p127f;

var<workgroup> tops: array<Top, 256>;  // [row][quarter]

fn with_one(top: Top, bound: f32, centre: u32) -> Top {
    let beats = vec4(bound) > top.bounds;
    let bounds = min(vec4(bound), vec4(bound, top.bounds.xyz));
    let moved = select(vec3(centre), vec3(0u, top.centres.xy), vec3(false, beats.xy));
    return Top(select(top.bounds, bounds, beats), select(top.centres, moved, beats.xyz));
}

// `scale` is the gain and the error.
fn with_four(top: Top, sums: vec4<Sum>, scale: vec2<f32>, first: u32) -> Top {
    let bounds = vec4<f32>(sums) * scale.x + biases[first / 4u] + scale.y;
    if !any(bounds > top.bounds.wwww) {
        return top;
    }
    let two = with_one(with_one(top, bounds.x, first), bounds.y, first + 1u);
    return with_one(with_one(two, bounds.z, first + 2u), bounds.w, first + 3u);
}

fn with_sixteen(top: Top, sums: Sums, row: vec4<f32>, tile: vec4<f32>, first: u32) -> Top {
    let scale = vec2(row.x * tile.x, row.y * tile.y + row.z * tile.z);
    let eight = with_four(with_four(top, sums.a, scale, first), sums.b, scale, first + 4u);
    return with_four(with_four(eight, sums.c, scale, first + 8u), sums.d, scale, first + 12u);
}

// The fourth bound is never among the first three of the whole, so it needs no centre.
fn merged(top: Top, other: Top) -> Top {
    let one = with_one(top, other.bounds.x, other.centres.x);
    let two = with_one(one, other.bounds.y, other.centres.y);
    return with_one(with_one(two, other.bounds.z, other.centres.z), other.bounds.w, 0u);
}

@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let word_count = params.words;
    let first_tile = params.first;
    let last_tile = params.last;
    let block = params.first_slot + id.x;
    let lane = thread % 16u;
    let quarter = thread / 16u;
    let own = block * 64u + lane * 4u;
    let none = Top(vec4(NO_BOUND), vec3(0u));
    var a = none;
    var b = none;
    var c = none;
    var d = none;
    for (var at = first_tile; at < last_tile; at++) {
        var x = Sums();
        var y = Sums();
        var z = Sums();
        var w = Sums();
        for (var word = 0u; word < word_count; word++) {
            let words = centres[(at * word_count + word) * 4u + quarter];
            let four = codes[(block * word_count + word) * 16u + lane];
            x = advance(x, words, four.x);
            y = advance(y, words, four.y);
            z = advance(z, words, four.z);
            w = advance(w, words, four.w);
        }
        let first = at * 64u + quarter * 16u;
        a = with_sixteen(a, x, factors[own], tiles[at], first);
        b = with_sixteen(b, y, factors[own + 1u], tiles[at], first);
        c = with_sixteen(c, z, factors[own + 2u], tiles[at], first);
        d = with_sixteen(d, w, factors[own + 3u], tiles[at], first);
    }
    tops[lane * 16u + quarter] = a;
    tops[lane * 16u + 4u + quarter] = b;
    tops[lane * 16u + 8u + quarter] = c;
    tops[lane * 16u + 12u + quarter] = d;
    workgroupBarrier();

    let row = block * 64u + thread;
    var top = none;
    var tag = params.nonce + row;
    if first_tile > 0u {
        top = Top(records[row].bounds, records[row].centres.xyz);
        tag = records[row].centres.w;
    }
    for (var i = 0u; i < 4u; i++) {
        top = merged(top, tops[thread * 4u + i]);
    }
    records[row] = Record(top.bounds, vec4(top.centres, tag + last_tile - first_tile));
}
