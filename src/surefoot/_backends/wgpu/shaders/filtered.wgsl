// A filter for each query. A row's label is its group in surefoot._protocols.search.Filter.

// Those of one group of rows. Matches rows.LABELS.
struct Labels {
    halves: array<Words, 2>,
    checksum: u32,
}

@group(0) @binding(9) var<storage> labels: array<Labels>;

// Those of sixteen rows, a quarter of a tile.
fn labels_of(quarter: u32) -> Words {
    return labels[quarter / 2u].halves[quarter % 2u];
}

fn passes(four: vec4<u32>, query: Query) -> vec4<bool> {
    return (four == vec4(query.named)) == vec4(query.inside != 0u);
}

fn only_passing(sums: Sums, own: Words, query: Query) -> Sums {
    return Sums(
        select(vec4(LOWEST), sums.a, passes(own.a, query)),
        select(vec4(LOWEST), sums.b, passes(own.b, query)),
        select(vec4(LOWEST), sums.c, passes(own.c, query)),
        select(vec4(LOWEST), sums.d, passes(own.d, query)),
    );
}

fn passing_bits(own: Words, query: Query) -> u32 {
    let bits = vec4(1u, 2u, 4u, 8u);
    let a = select(vec4(0u), bits, passes(own.a, query));
    let b = select(vec4(0u), bits * 0x10u, passes(own.b, query));
    let c = select(vec4(0u), bits * 0x100u, passes(own.c, query));
    let d = select(vec4(0u), bits * 0x1000u, passes(own.d, query));
    return total(a + b + c + d);
}

// A bit for each row of the group that passes, and zero if its labels have the right checksum.
fn filter_group(group: u32, query: Query) -> vec2<u32> {
    let low = labels_of(2u * group);
    let high = labels_of(2u * group + 1u);
    let checksum = sum_of(low) + sum_of(high) + group + 1u;
    let bits = passing_bits(low, query) | (passing_bits(high, query) << 16u);
    return vec2(bits, checksum - labels[group].checksum);
}
