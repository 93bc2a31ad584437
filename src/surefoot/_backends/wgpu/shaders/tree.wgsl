// The walk of gpu_common/tree.py, in float32. gpu_common/float32_tree.py gives the buffers' layouts.
//
// A leaf is [DIMS + 1][LEAF], and a node is [2 DIMS + 1][FANOUT]. The last column holds the stored
// rows' numbers, or the least under each child.

// Matches PARAMS in wgpu/tree.py.
struct Params {
    first: u32,  // this dispatch's first thread
    count: u32,
    rows: u32,
    top: u32,
    root: u32,
    listing: u32,
    tagged: u32,
    inside: u32,
    most_steps: u32,
    nonce: u32,
}

@group(0) @binding(0) var<uniform> params: Params;
@group(0) @binding(1) var<storage, read> leaves: array<u32>;
@group(0) @binding(2) var<storage, read> nodes: array<u32>;
@group(0) @binding(3) var<storage, read> tags: array<i32>;
@group(0) @binding(4) var<storage, read> points: array<f32>;
@group(0) @binding(5) var<storage, read> asks: array<u32>;
@group(0) @binding(6) var<storage, read_write> words: array<u32>;

const NO_ROWS = -2;
const MIXED = -3;
const NONE = 0xffffffffu;
const ALL_CHILDREN = (1u << FANOUT) - 1u;

struct Entry {
    key: f32,
    row: u32,
}

var<private> query: array<f32, DIMS>;
var<private> named: i32;

fn before(a: Entry, b: Entry) -> bool {
    return a.key < b.key || (a.key == b.key && a.row < b.row);
}

fn passes(at: u32) -> bool {
    if params.tagged == 0u {
        return true;
    }
    let tag = tags[at];
    return tag == MIXED || (tag != NO_ROWS && (tag == named) == (params.inside != 0u));
}

fn with_term(key: f32, q: f32, x: f32) -> f32 {
    if PRODUCT {
        return key - q * x;
    } else if MANHATTAN {
        return key + abs(q - x);
    } else if CHEBYSHEV {
        return max(key, abs(q - x));
    }
    return key + (q - x) * (q - x);
}

fn row_key(at: u32) -> f32 {
    var key = 0.0;
    for (var dim = 0u; dim < DIMS; dim++) {
        key = with_term(key, query[dim], bitcast<f32>(leaves[at + dim * LEAF]));
    }
    return key;
}

// Lowered, so that no row in the box gets less, even if the compiler rounds the two differently.
fn box_key(at: u32) -> f32 {
    var key = 0.0;
    var size = 0.0;
    for (var dim = 0u; dim < DIMS; dim++) {
        let q = query[dim];
        let low = bitcast<f32>(nodes[at + dim * FANOUT]);
        let high = bitcast<f32>(nodes[at + (DIMS + dim) * FANOUT]);
        let nearest = select(min(max(q, low), high), select(high, low, q < 0.0), PRODUCT);
        key = with_term(key, q, nearest);
        size += abs(q);
    }
    return key - (0x1p-18f * select(key, size, PRODUCT) + 0x1p-120f);
}

// Those of all the nodes on this level.
fn children(level: u32) -> u32 {
    return (((params.rows - 1u) / LEAF) >> (FANOUT_BITS * level)) + 1u;
}

// The open children that may hold a row before `worst`, as bits, and the nearest of them.
fn reached(node: u32, open: u32, worst: Entry) -> vec2<u32> {
    var found = vec2(0u, NONE);
    var nearest = worst;
    for (var child = 0u; child < FANOUT; child++) {
        if ((open >> child) & 1u) != 0u {
            let at = node * (2u * DIMS + 1u) * FANOUT + child;
            let bound = Entry(box_key(at), nodes[at + 2u * DIMS * FANOUT]);
            if before(bound, worst) && passes(children(0u) * LEAF + node * FANOUT + child) {
                found.x |= 1u << child;
                if before(bound, nearest) {
                    nearest = bound;
                    found.y = child;
                }
            }
        }
    }
    return found;
}

// After 65,535 turns of a thread's loops in all, lavapipe silently ends each at its first turn.
fn loops_still_run() -> bool {
    let odd = params.nonce & 1u;  // so that no compiler knows the count
    var turns = 0u;
    for (var left = 6u | odd; left != 0u; left &= left - 1u) {
        turns++;
    }
    return turns == 2u + odd;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let count = params.count;
    if params.first + id.x >= count {
        return;
    }
    let index = asks[3u * count + params.first + id.x];
    for (var dim = 0u; dim < DIMS; dim++) {
        query[dim] = points[dim * count + index];
    }
    named = bitcast<i32>(asks[index]);
    let start = HEADS * count + asks[count + index];
    let wanted = asks[2u * count + index];

    var keys: array<f32, LIST>;
    var rows: array<u32, LIST>;
    var open: array<u32, LEVELS>;
    var last = Entry(-HIGHEST_KEY, 0u);
    var found = 0u;
    var steps = 0u;
    var read = 0u;
    var sum = 0u;
    var passing = params.listing == 0u || wanted > 0u;
    while passing {
        let size = min(wanted - found, LIST);
        var filled = 0u;
        var worst = Entry(points[DIMS * count + index], NONE);
        var level = params.top;
        var first = params.root;  // of this level's nodes
        var node = 0u;
        open[level] = ALL_CHILDREN;
        while level <= params.top && steps <= params.most_steps {
            // All threads find their next leaf before any reads one, so that they diverge little.
            var leaf = NONE;
            while leaf == NONE && level <= params.top && steps <= params.most_steps {
                let real = (1u << min(children(level) - node * FANOUT, FANOUT)) - 1u;
                let next = reached(first + node, open[level] & real, worst);
                open[level] = next.x & ~(1u << (next.y % FANOUT));
                steps++;
                if next.y != NONE && level == 0u {
                    leaf = node * FANOUT + next.y;
                } else if next.y != NONE {
                    first -= children(level);
                    node = node * FANOUT + next.y;
                    level--;
                    open[level] = ALL_CHILDREN;
                }
                while level <= params.top && open[level] == 0u {
                    level++;
                    first += children(level);
                    node /= FANOUT;
                }
            }
            if leaf == NONE {
                break;
            }
            steps++;
            read++;
            for (var i = 0u; i < min(params.rows - leaf * LEAF, LEAF); i++) {
                let at = leaf * (DIMS + 1u) * LEAF + i;
                let key = row_key(at);
                if key > worst.key || key < last.key {
                    continue;
                }
                let entry = Entry(key, leaves[at + DIMS * LEAF]);
                if !(before(entry, worst) && before(last, entry) && passes(leaf * LEAF + i)) {
                    continue;
                }
                if params.listing == 0u {
                    found++;
                    continue;
                }
                filled = min(filled + 1u, size);
                var slot = filled - 1u;
                while slot > 0u && before(entry, Entry(keys[slot - 1u], rows[slot - 1u])) {
                    keys[slot] = keys[slot - 1u];
                    rows[slot] = rows[slot - 1u];
                    slot--;
                }
                keys[slot] = entry.key;
                rows[slot] = entry.row;
                if filled == size {
                    worst = Entry(keys[size - 1u], rows[size - 1u]);
                }
            }
        }
        for (var slot = 0u; slot < filled; slot++) {
            words[start + found + slot] = rows[slot];
            sum += rows[slot];
            last = Entry(keys[slot], rows[slot]);
        }
        found += filled;
        passing = filled == LIST && found < wanted && steps <= params.most_steps;
    }

    for (var slot = found; slot < wanted; slot++) {
        words[start + slot] = 0u;
    }
    let settled = steps <= params.most_steps && loops_still_run();
    let counted = vec3(found, max(steps, 1u), read) * u32(settled);
    let key = bitcast<u32>(last.key);
    words[index] = counted.x;
    words[count + index] = counted.y;
    words[2u * count + index] = counted.z;
    words[3u * count + index] = key;
    words[4u * count + index] = params.nonce - (sum + counted.x + counted.y + counted.z + key);
}
