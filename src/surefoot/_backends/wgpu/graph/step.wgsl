// What every shader of a step declares. layout.py describes the buffers. The generated part adds
// `memory`, the kernels, `main`, and the constants in capitals.

struct Control {
    // Where the copy of the state that the first step reads begins.
    now: u32,
    steps: u32,
    // A zero that the compiler cannot see through.
    zero: u32,
    // Where each kernel's arrays begin. Kernels that differ only in that share their code.
    offsets: array<vec4<u32>, OFFSETS>,
}

// The status words, which begin `outputs`: whether an int64 left its 32 bits; where a launch with
// loops goes on, or 0 if it has finished; and how many steps it has taken.
const OVERFLOWED = 0u;
const RESUME_AT = 1u;
const STEPS_TAKEN = 2u;

@group(0) @binding(0) var<uniform> control: Control;
@group(0) @binding(1) var<storage, read> fixed: array<u32>;
@group(0) @binding(2) var<storage, read> inputs: array<u32>;
@group(0) @binding(3) var<storage, read_write> outputs: array<u32>;

var<workgroup> partial: array<u32, THREADS>;

var<private> zero: u32;
var<private> now: u32;
var<private> then: u32;
var<private> input_record: u32;
var<private> output_record: u32;

fn begin_step(state: u32, number: u32) {
    now = state;
    then = STATE_WORDS - state;
    input_record = number * INPUT_WORDS;
    output_record = FIRST_OUTPUT + number * OUTPUT_WORDS;
}

fn whole(bits: u32) -> i32 {
    return bitcast<i32>(bits);
}

fn natural(bits: u32) -> u32 {
    return bits;
}

fn real(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

// An int64 is held in 32 bits, and a result beyond them is reported.
fn narrow(result: i32, overflowed: bool) -> i32 {
    if overflowed {
        outputs[OVERFLOWED] = 1u;
    }
    return result;
}

fn long_add(a: i32, b: i32) -> i32 {
    let sum = a + b;
    return narrow(sum, ((a ^ sum) & (b ^ sum)) < 0);
}

fn long_subtract(a: i32, b: i32) -> i32 {
    let difference = a - b;
    return narrow(difference, ((a ^ b) & (a ^ difference)) < 0);
}

// A product that wrapped is out by at least 2^32, far more than the rounding of its estimate.
fn long_multiply(a: i32, b: i32) -> i32 {
    let product = a * b;
    return narrow(product, abs(f32(a) * f32(b) - f32(product)) > 1e9);
}

fn long_shift(a: i32, count: i32) -> i32 {
    let near = u32(count) < 32u;
    let shifted = select(0, a << u32(count), near);
    return narrow(shifted, select((a != 0) & (u32(count) < 64u), (shifted >> u32(count)) != a, near));
}

// An infinity or a NaN. Under fast-math, as on Metal, a compiler that saw one could drop the code.
fn special(bits: u32) -> f32 {
    return bitcast<f32>(bits | zero);
}
