// What every shader of a step declares. layout.py describes the buffers. The generated part adds
// `memory`, the kernels, `main`, and the constants in capitals.

struct Control {
    // Where the copy of the state that the first step reads begins.
    now: u32,
    steps: u32,
    // A zero that the compiler cannot see through.
    zero: u32,
}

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
    output_record = STATE_WORDS + number * OUTPUT_WORDS;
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

// An infinity or a NaN. Under fast-math, as on Metal, a compiler that saw one could drop the code.
fn special(bits: u32) -> f32 {
    return bitcast<f32>(bits | zero);
}
