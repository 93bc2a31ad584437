// Element i of the result is row i of a block of a tiled product.
fn add_outer(sums: mat4x4<f32>, x: vec4<f32>, y: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(
        fma(x.xxxx, y, sums[0]),
        fma(x.yyyy, y, sums[1]),
        fma(x.zzzz, y, sums[2]),
        fma(x.wwww, y, sums[3]),
    );
}
