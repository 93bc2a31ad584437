// c = a b in float32, for a batch of matrices with any offsets and strides.
//
// A workgroup makes 128 x 128 results, and each of its 256 threads keeps 8 x 8 of them in
// registers. The grid is (columns / 128, rows / 128, matrices), rounded up. The host declares
// A_ALONG_INNER and B_ALONG_INNER: whether the operand's values are adjacent along the inner
// dimension. They decide only which thread loads what, so that neighbours read together.

// Offsets and strides count values.
struct Layout {
    offset: u32,
    matrix: u32,
    row: u32,
    column: u32,
}

struct Shape {
    a: Layout,
    b: Layout,
    c: Layout,
    rows: u32,
    columns: u32,
    inner: u32,
}

@group(0) @binding(0) var<uniform> shape: Shape;
@group(0) @binding(1) var<storage, read> a: array<f32>;
@group(0) @binding(2) var<storage, read> b: array<f32>;
@group(0) @binding(3) var<storage, read_write> c: array<f32>;

// Among eight variants on an H100, none was 2% faster; double buffering was 8% slower.
const SIDE = 128u;
const STEP = 16u;
// One more than a panel's 32 groups of four lines, which keeps stores on different banks.
const PITCH = 33u;

var<workgroup> a_panel: array<vec4<f32>, STEP * PITCH>;
var<workgroup> b_panel: array<vec4<f32>, STEP * PITCH>;

// Loops are written out below: the compiler's guard against endless ones stops it unrolling them.
var<private> top_left: mat4x4<f32>;
var<private> top_right: mat4x4<f32>;
var<private> bottom_left: mat4x4<f32>;
var<private> bottom_right: mat4x4<f32>;

// A thread's part in filling a panel: two groups of four lines (rows of a, or columns of b).
struct Loader {
    start: u32,
    line_stride: u32,
    inner_stride: u32,
    // The inner position of the first group, and how much further on the second is.
    k: u32,
    k_gap: u32,
    start_gap: u32,
    slot: u32,
    slot_gap: u32,
}

fn loader(thread: u32, along_inner: bool, corner: u32, line: u32, inner: u32) -> Loader {
    if along_inner {
        let k = thread % STEP;
        let group = thread / STEP;
        let start = corner + 4u * group * line + k * inner;
        return Loader(start, line, inner, k, 0u, 64u * line, k * PITCH + group, 16u);
    }
    let k = thread / 32u;
    let group = thread % 32u;
    let start = corner + 4u * group * line + k * inner;
    return Loader(start, line, inner, k, 8u, 8u * inner, k * PITCH + group, 8u * PITCH);
}

// Lines past the last are read unguarded, which wgpu makes harmless: they reach only results
// that are never stored. Inner positions past the last would reach all, and read as zero.
fn four_of_a(at: u32, stride: u32, k: u32) -> vec4<f32> {
    let values = vec4(a[at], a[at + stride], a[at + 2u * stride], a[at + 3u * stride]);
    return select(vec4(0.0), values, k < shape.inner);
}

fn four_of_b(at: u32, stride: u32, k: u32) -> vec4<f32> {
    let values = vec4(b[at], b[at + stride], b[at + 2u * stride], b[at + 3u * stride]);
    return select(vec4(0.0), values, k < shape.inner);
}

fn fetch(x: Loader, y: Loader, k: u32) -> mat4x4<f32> {
    let i = x.start + k * x.inner_stride;
    let j = y.start + k * y.inner_stride;
    return mat4x4(
        four_of_a(i, x.line_stride, k + x.k),
        four_of_a(i + x.start_gap, x.line_stride, k + x.k + x.k_gap),
        four_of_b(j, y.line_stride, k + y.k),
        four_of_b(j + y.start_gap, y.line_stride, k + y.k + y.k_gap),
    );
}

fn add_term(at: vec2<u32>) {
    let top = a_panel[at.y];
    let bottom = a_panel[at.y + 16u];
    let left = b_panel[at.x];
    let right = b_panel[at.x + 16u];
    top_left = add_outer(top_left, top, left);
    top_right = add_outer(top_right, top, right);
    bottom_left = add_outer(bottom_left, bottom, left);
    bottom_right = add_outer(bottom_right, bottom, right);
}

fn add_four_terms(at: vec2<u32>) {
    add_term(at);
    add_term(at + PITCH);
    add_term(at + 2u * PITCH);
    add_term(at + 3u * PITCH);
}

fn store_row(values: vec4<f32>, matrix: u32, row: u32, column: u32) {
    if row >= shape.rows {
        return;
    }
    let stride = shape.c.column;
    let at = shape.c.offset + matrix * shape.c.matrix + row * shape.c.row + column * stride;
    if column < shape.columns { c[at] = values.x; }
    if column + 1u < shape.columns { c[at + stride] = values.y; }
    if column + 2u < shape.columns { c[at + 2u * stride] = values.z; }
    if column + 3u < shape.columns { c[at + 3u * stride] = values.w; }
}

fn store_block(sums: mat4x4<f32>, matrix: u32, row: u32, column: u32) {
    store_row(sums[0], matrix, row, column);
    store_row(sums[1], matrix, row + 1u, column);
    store_row(sums[2], matrix, row + 2u, column);
    store_row(sums[3], matrix, row + 3u, column);
}

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) tile: vec3<u32>) {
    let top = tile.y * SIDE;
    let left = tile.x * SIDE;
    let a_corner = shape.a.offset + tile.z * shape.a.matrix + top * shape.a.row;
    let b_corner = shape.b.offset + tile.z * shape.b.matrix + left * shape.b.column;
    let x = loader(thread, A_ALONG_INNER, a_corner, shape.a.row, shape.a.column);
    let y = loader(thread, B_ALONG_INNER, b_corner, shape.b.column, shape.b.row);
    // 32 neighbouring threads cover 8 x 4 places, so they read the fewest different values.
    let place = vec2(thread % 8u + thread / 32u % 2u * 8u, thread / 8u % 4u + thread / 64u * 4u);

    var next = fetch(x, y, 0u);
    let inner = shape.inner;  // FXC can refuse a barrier in a loop whose condition reads a buffer
    for (var k = 0u; k < inner; k += STEP) {
        a_panel[x.slot] = next[0];
        a_panel[x.slot + x.slot_gap] = next[1];
        b_panel[y.slot] = next[2];
        b_panel[y.slot + y.slot_gap] = next[3];
        workgroupBarrier();
        next = fetch(x, y, k + STEP);
        add_four_terms(place);
        add_four_terms(place + 4u * PITCH);
        add_four_terms(place + 8u * PITCH);
        add_four_terms(place + 12u * PITCH);
        workgroupBarrier();
    }

    let row = top + 4u * place.y;
    let column = left + 4u * place.x;
    store_block(top_left, tile.z, row, column);
    store_block(top_right, tile.z, row, column + 64u);
    store_block(bottom_left, tile.z, row + 64u, column);
    store_block(bottom_right, tile.z, row + 64u, column + 64u);
}
