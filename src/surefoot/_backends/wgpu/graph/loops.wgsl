// What a shader with loops declares as well.

var<workgroup> decision: u32;

// The first thread's word, as a value that barriers may depend on.
fn agreed(thread: u32, word: u32) -> u32 {
    if thread == 0u {
        decision = word;
    }
    return workgroupUniformLoad(&decision);
}
