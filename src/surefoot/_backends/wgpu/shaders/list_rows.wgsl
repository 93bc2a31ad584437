// Step 4. A workgroup for each query raises its cutoff to the k-th best row's floor, and appends
// the rows that reach it to one list for all queries.

@group(0) @binding(1) var<storage> orders: array<Order>;
@group(0) @binding(2) var<storage> rescanned: array<Rescanned>;
@group(0) @binding(3) var<storage> groups: array<Group>;
@group(0) @binding(4) var<storage, read_write> used: atomic<u32>;
// A report (checks.REPORT) for each order, and then pairs of a row and a ceiling.
@group(0) @binding(5) var<storage, read_write> output: array<vec2<u32>>;

const REPORT_PAIRS = 4u;
const SUMS = 3u;

var<workgroup> reaching: atomic<u32>;
var<workgroup> written: atomic<u32>;
var<workgroup> start: u32;
var<workgroup> sums: array<atomic<u32>, SUMS>;

fn offer_floor(ceiling: u32, gap: f32, sieve: Sieve) {
    if ceiling >= sieve.least {
        offer(key_of(score_of(ceiling) - gap), sieve);
    }
}

fn offer_floors(thread: u32, owner: u32, sieve: Sieve) {
    let order = orders[owner];
    for (var i = thread; i < order.count * 8u; i += THREADS) {
        let item = order.first + i / 8u;
        let ceilings = rescanned[item].ceilings[i % 8u];
        if any(ceilings >= vec4(sieve.least)) {
            let gap = rescanned[item].gap;
            offer_floor(ceilings.x, gap, sieve);
            offer_floor(ceilings.y, gap, sieve);
            offer_floor(ceilings.z, gap, sieve);
            offer_floor(ceilings.w, gap, sieve);
        }
    }
}

// Returns its share of the list's checksum.
fn append(row: u32, ceiling: u32, cutoff: u32) -> u32 {
    if ceiling < cutoff {
        return 0u;
    }
    let pair = vec2(row, bitcast<u32>(score_of(ceiling)));
    output[params.orders * REPORT_PAIRS + start + atomicAdd(&written, 1u)] = pair;
    return pair.x + pair.y;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3<u32>) {
    let order = orders[id.x];
    let cutoff = raised_cutoff(thread, id.x, order.cutoff);

    if thread < SUMS {
        atomicStore(&sums[thread], 0u);
        atomicStore(&reaching, 0u);
        atomicStore(&written, 0u);
    }
    workgroupBarrier();

    var own = vec4(0u);
    for (var i = thread; i < order.count * 8u; i += THREADS) {
        own += vec4<u32>(rescanned[order.first + i / 8u].ceilings[i % 8u] >= vec4(cutoff));
    }
    atomicAdd(&reaching, total(own));
    workgroupBarrier();
    let count = atomicLoad(&reaching);
    let fits = count <= params.capacity;
    if thread == 0u {
        start = atomicAdd(&used, select(0u, count, fits));
    }
    workgroupBarrier();

    var digest = 0u;
    var sealed = 0u;
    var checksum = 0u;
    for (var item = order.first + thread; item < order.first + order.count; item += THREADS) {
        let group = rescanned[item].group;
        var seal = params.nonce;
        for (var i = 0u; i < 8u; i++) {
            let ceilings = rescanned[item].ceilings[i];
            seal = fold4(seal, ceilings);
            if fits && any(ceilings >= vec4(cutoff)) {
                let rows = groups[group].rows[i];
                checksum += append(rows.x, ceilings.x, cutoff);
                checksum += append(rows.y, ceilings.y, cutoff);
                checksum += append(rows.z, ceilings.z, cutoff);
                checksum += append(rows.w, ceilings.w, cutoff);
            }
        }
        digest += fold(group, rescanned[item].maximum);
        sealed += u32(rescanned[item].seal == fold(seal, item));
    }
    atomicAdd(&sums[0], digest);
    atomicAdd(&sums[1], sealed);
    atomicAdd(&sums[2], checksum);
    workgroupBarrier();

    if thread == 0u {
        let a = vec4(count, cutoff, atomicLoad(&sums[0]), atomicLoad(&sums[1]));
        let b = vec3(start, atomicLoad(&written), atomicLoad(&sums[2]));
        let at = id.x * REPORT_PAIRS;
        output[at] = a.xy;
        output[at + 1u] = a.zw;
        output[at + 2u] = b.xy;
        output[at + 3u] = vec2(b.z, fold4(fold4(params.nonce, a), vec4(b, id.x)));
    }
}
