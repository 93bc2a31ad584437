// Step 2. A workgroup for each slot sets its threshold from the runs' lower bounds, reads the runs
// whose upper bounds reach it, and lists their groups that do.

// Matches checks.GROUP_REPORT.
struct GroupReport {
    count: u32,    // more than `params.max_groups` if the list is not whole
    threshold: u32,
    groups: u32,   // a digest of the list
    answer: u32,   // the sum of the runs' digests, which for a canary is known
    query: u32,    // the sum of the slot's codes and factors
    runs: u32,     // how many had good tags
    mismatch: u32,  // zero if the maxima that were read are those that the scan stored
    tag: u32,
}

@group(0) @binding(1) var<storage> tiles: array<Tile>;
@group(0) @binding(2) var<storage> codes: array<u32>;
@group(0) @binding(3) var<storage> queries: array<Query>;
@group(0) @binding(4) var<storage> maxima: array<TileMaxima>;
@group(0) @binding(5) var<storage> runs: array<Run>;
@group(0) @binding(6) var<storage, read_write> lists: array<vec2<u32>>;  // [slot][max_groups]
@group(0) @binding(7) var<storage, read_write> tasks: array<RescanTask>;
@group(0) @binding(8) var<storage, read_write> group_reports: array<GroupReport>;

const RUNS_AT_ONCE = 2048u;
const SUMS = 5u;

var<workgroup> opened: array<u32, RUNS_AT_ONCE>;
var<workgroup> opening: atomic<u32>;
var<workgroup> listed: atomic<u32>;
var<workgroup> sums: array<atomic<u32>, SUMS>;

fn count_lower_bounds(thread: u32, held: u32, radix: RadixPass) {
    for (var run = thread; run < params.runs; run += THREADS) {
        count_key(runs[held * params.runs + run].lower_bound, radix);
    }
}

// Returns its share of the list's digest.
fn list(slot: u32, group: u32, maximum: u32) -> u32 {
    let place = atomicAdd(&listed, 1u);
    if place < params.max_groups {
        lists[slot * params.max_groups + place] = vec2(group, maximum);
    }
    return fold(group, maximum);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let run_count = params.runs;
    let held = params.first + id.x;
    let slot = params.first_slot + held;
    let query = queries[slot];
    let threshold = raised_threshold(thread, held, query.least);
    let depth = (params.tiles + params.runs - 1u) / params.runs;

    if thread < SUMS {
        atomicStore(&sums[thread], 0u);
        atomicStore(&listed, 0u);
    }

    var own = GroupReport();
    for (var start = 0u; start < run_count; start += RUNS_AT_ONCE) {
        if thread == 0u {
            atomicStore(&opening, 0u);
        }
        workgroupBarrier();
        let end = min(start + RUNS_AT_ONCE, run_count);
        for (var index = start + thread; index < end; index += THREADS) {
            let place = held * params.runs + index;
            let run = runs[place];
            own.runs += u32(run.tag == run_tag(place, run));
            own.answer += run.digest;
            if run.upper_bound >= threshold {
                opened[atomicAdd(&opening, 1u)] = index;
                own.mismatch += run.digest;
            }
        }
        workgroupBarrier();
        let count = atomicLoad(&opening);
        for (var i = thread; i < count * depth; i += THREADS) {
            let at = opened[i % count] + i / count * params.runs;
            if at < params.tiles {
                let pair = unpack_maxima(maxima[at * params.slots + held]);
                let tile = tiles[at];
                own.mismatch -= tile_digest(tile.number, pair);
                if group_bounds(pair.x, query, tile).x >= threshold {
                    own.groups += list(slot, 2u * tile.number, pair.x);
                }
                if group_bounds(pair.y, query, tile).x >= threshold {
                    own.groups += list(slot, 2u * tile.number + 1u, pair.y);
                }
            }
        }
        workgroupBarrier();
    }
    for (var word = thread; word < params.words; word += THREADS) {
        own.query += codes[first_code(slot) + word * params.block];
    }

    atomicAdd(&sums[0], own.groups);
    atomicAdd(&sums[1], own.answer);
    atomicAdd(&sums[2], own.query);
    atomicAdd(&sums[3], own.runs);
    atomicAdd(&sums[4], own.mismatch);
    workgroupBarrier();
    if thread == 0u {
        let factors = bitcast<vec3<u32>>(vec3(query.step, query.length, query.residual));
        let others = query.shift + query.least + query.canary + query.named + query.inside;
        let checksum = total(vec4(factors, others)) + bitcast<u32>(query.slack);
        let a = vec4(atomicLoad(&listed), threshold, atomicLoad(&sums[0]), atomicLoad(&sums[1]));
        let b = vec3(atomicLoad(&sums[2]) + checksum, atomicLoad(&sums[3]), atomicLoad(&sums[4]));
        let tag = fold4(fold4(params.nonce, a), vec4(b, slot));
        group_reports[slot] = GroupReport(a.x, a.y, a.z, a.w, b.x, b.y, b.z, tag);
        // For a re-scan that follows at once. Otherwise the host writes denser tasks over these.
        let whole = select(0u, a.x, a.x <= params.max_groups);
        tasks[slot] = RescanTask(slot, slot * params.max_groups, whole, threshold);
    }
}
