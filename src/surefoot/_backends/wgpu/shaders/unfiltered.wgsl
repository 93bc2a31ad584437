// Takes the place of filtered.wgsl when every row passes.

fn labels_of(quarter: u32) -> Words {
    return Words();
}

fn only_passing(sums: Sums, own: Words, query: Query) -> Sums {
    return sums;
}

fn filter_group(group: u32, query: Query) -> vec2<u32> {
    return vec2(0xffffffffu, 0u);
}
