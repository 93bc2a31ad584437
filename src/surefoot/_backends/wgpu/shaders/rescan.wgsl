// Step 3. A thread for each listed group scores its rows again, now each with its own bias.

@group(0) @binding(1) var<storage> rows: array<Words>;  // [tile / stripes][word][4]
@group(0) @binding(2) var<storage> groups: array<Group>;
@group(0) @binding(3) var<storage> tiles: array<Tile>;
@group(0) @binding(4) var<storage> codes: array<u32>;
@group(0) @binding(5) var<storage> queries: array<Query>;
@group(0) @binding(6) var<storage> lists: array<vec2<u32>>;
@group(0) @binding(7) var<storage> tasks: array<RescanTask>;
@group(0) @binding(8) var<storage, read_write> rescanned: array<Rescanned>;

fn keys_of(scores: vec4<f32>) -> vec4<u32> {
    return vec4(key_of(scores.x), key_of(scores.y), key_of(scores.z), key_of(scores.w));
}

// The keys of infinities and NaNs lie outside those of all numbers.
fn finite(keys: vec4<u32>) -> vec4<bool> {
    return (keys >= vec4(0x00800000u)) & (keys < vec4(0xff800000u));
}

// The last task that starts at or before this item.
fn task_of(item: u32) -> RescanTask {
    var low = 0u;
    var high = params.tasks;
    while high - low > 1u {
        let middle = (low + high) / 2u;
        if tasks[middle].first <= item {
            low = middle;
        } else {
            high = middle;
        }
    }
    return tasks[low];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let item = params.first + id.x;
    if item >= params.last {
        return;
    }
    let task = task_of(item);
    if item - task.first >= task.count {
        return;
    }
    let entry = lists[task.slot * params.max_groups + item - task.first];
    let group = entry.x;
    let at = group / 2u;
    if at % params.stripes != params.stripe {
        return;
    }

    let group_start = at / params.stripes * params.words * 4u + group % 2u * 2u;
    let slot_codes = first_code(task.slot);
    var low = Sums();
    var high = Sums();
    var word = 0u;
    for (; word < params.words; word++) {
        let code = codes[slot_codes + word * params.block];
        low = advance(low, rows[group_start + word * 4u], code);
        high = advance(high, rows[group_start + word * 4u + 1u], code);
    }

    let query = queries[task.slot];
    let tile = tiles[at];
    let passing = filter_group(group, query);
    let allowed = select(tile.allowed.x, tile.allowed.y, group % 2u == 1u) & passing.x;
    let maximum = max(highest_allowed(low, allowed), highest_allowed(high, allowed >> 16u));
    var valid = word == params.words && agree(encode_maximum(maximum, query), entry.y, query, tile);

    let error = error_of(query, tile);
    var sums = array(low.a, low.b, low.c, low.d, high.a, high.b, high.c, high.d);
    var tag = params.nonce;
    var checksum = group + 1u;
    for (var i = 0u; i < 8u; i++) {
        let bias = groups[group].bias[i];
        let keys = keys_of(vec4<f32>(sums[i]) * (query.step * tile.step) + bias + error);
        let stored = select(vec4(NOTHING), keys, low_bits(allowed >> (4u * i)));
        rescanned[item].upper_bounds[i] = stored;
        tag = fold4(tag, stored);
        checksum += total(bitcast<vec4<u32>>(bias) + groups[group].rows[i]);
        valid = valid && all(finite(keys));
    }
    valid = valid && checksum == groups[group].checksum && passing.y == 0u;
    rescanned[item].group = group;
    rescanned[item].maximum = entry.y;
    rescanned[item].gap = (1.0 + params.caution) * error + tile.slack + query.slack;
    rescanned[item].tag = fold(tag, item) + u32(!valid);
}
