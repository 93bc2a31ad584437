// float32 functions that are good to a few roundings. WGSL's own promise much less: sin and cos
// 2^-11, log only an absolute error near 1, and nothing at all for infinities and NaNs.
// The polynomials are Taylor series, on ranges where the first omitted term is below a rounding.

const HALF_PI = 1.5707963267948966;
const LN_2 = 0.6931471805599453;

fn nan() -> f32 {
    return special(0x7fc00000u);
}

fn infinity() -> f32 {
    return special(0x7f800000u);
}

fn real_isnan(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}

fn real_isfinite(x: f32) -> bool {
    return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u;
}

fn with_sign_of(size: f32, x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(size) ^ (bitcast<u32>(x) & 0x80000000u));
}

fn real_not_equal(a: f32, b: f32) -> bool {
    return (a != b) | real_isnan(a) | real_isnan(b);
}

fn real_maximum(a: f32, b: f32) -> f32 {
    return select(max(a, b), nan(), real_isnan(a) | real_isnan(b));
}

fn real_minimum(a: f32, b: f32) -> f32 {
    return select(min(a, b), nan(), real_isnan(a) | real_isnan(b));
}

// For |x| <= 0.35.
fn small_expm1(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    return x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail));
}

fn two_to(n: i32) -> f32 {
    return bitcast<f32>((n + 127) << 23u);
}

fn real_exp(x: f32) -> f32 {
    let bounded = clamp(x, -105.0, 89.0);
    let n = round(bounded * (1.0 / LN_2));
    // ln 2 in two parts, of which the first has so few bits that its product is exact.
    let rest = fma(n, 2.1219444005469057e-4, opaque(fma(n, -0.693359375, bounded)));
    let half = i32(n) >> 1u;
    let scaled = opaque((1.0 + small_expm1(rest)) * two_to(half)) * two_to(i32(n) - half);
    return select(scaled, x, real_isnan(x));
}

// Stops a compiler from regrouping the arithmetic on either side.
fn opaque(x: f32) -> f32 {
    return special(bitcast<u32>(x));
}

fn real_expm1(x: f32) -> f32 {
    return select(real_exp(x) - 1.0, small_expm1(x), abs(x) < 0.35);
}

// log(1 + x) = 2 atanh(x / (2 + x)), for x in [-0.3, 0.42].
fn small_log1p(x: f32) -> f32 {
    let s = x / (2.0 + x);
    let z = s * s;
    return s * (2.0 + z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0)))));
}

fn real_log(x: f32) -> f32 {
    // x = m 2^n, with m in [sqrt(1/2), sqrt(2)).
    let bits = bitcast<i32>(x);
    let n = (bits - 0x3f3504f3) >> 23u;
    let m = bitcast<f32>(bits - (n << 23u));
    let ordinary = select(x, fma(f32(n), LN_2, small_log1p(m - 1.0)), real_isfinite(x));
    return select(select(ordinary, nan(), bits < 0), -infinity(), x == 0.0);
}

fn real_log1p(x: f32) -> f32 {
    return select(real_log(1.0 + x), small_log1p(x), abs(x) < 0.29);
}

fn real_sigmoid(x: f32) -> f32 {
    let e = real_exp(-abs(x));
    return select(1.0, e, x < 0.0) / (1.0 + e);
}

fn real_tanh(x: f32) -> f32 {
    let e = real_expm1(-2.0 * abs(x));
    return with_sign_of(abs(e / (2.0 + e)), x);
}

// sin(x + quarters pi / 2). pi / 2 is taken in three parts, which serves up to |x| of about 10^5.
fn turned_sine(x: f32, quarters: i32) -> f32 {
    let n = round(x * (1.0 / HALF_PI));
    let coarse = opaque(fma(n, -4.837512969970703e-4, opaque(fma(n, -1.5703125, x))));
    let r = clamp(fma(n, -7.549789954891882e-8, coarse), -1.0, 1.0);
    let z = r * r;
    let sine = r + r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z / 362880.0)));
    let cosine = 1.0 + z * (-0.5 + z * (1.0 / 24.0 + z * (-1.0 / 720.0 + z / 40320.0)));
    let quadrant = i32(n) + quarters;
    let size = select(sine, cosine, (quadrant & 1) != 0);
    return select(nan(), select(size, -size, (quadrant & 2) != 0), real_isfinite(x));
}

fn real_sin(x: f32) -> f32 {
    return turned_sine(x, 0);
}

fn real_cos(x: f32) -> f32 {
    return turned_sine(x, 1);
}

fn real_atan2(y: f32, x: f32) -> f32 {
    let larger = max(abs(x), abs(y));
    let ratio = select(min(abs(x), abs(y)) / larger, f32(larger > 0.0), abs(x) == abs(y));
    // Two halvings of the angle bring its tangent below 0.2.
    let half = ratio / (1.0 + sqrt(1.0 + ratio * ratio));
    let t = half / (1.0 + sqrt(1.0 + half * half));
    let z = t * t;
    var angle = 4.0 * t * (1.0 + z * (-1.0 / 3.0 + z * (1.0 / 5.0 + z * (-1.0 / 7.0 + z / 9.0))));
    angle = select(angle, HALF_PI - angle, abs(y) > abs(x));
    angle = select(angle, 2.0 * HALF_PI - angle, bitcast<i32>(x) < 0);
    return select(with_sign_of(angle, y), nan(), real_isnan(x) | real_isnan(y));
}

// Beyond the series, formula 7.1.26 of Abramowitz and Stegun, whose error is 1.5e-7.
fn real_erf(x: f32) -> f32 {
    let z = x * x;
    let tail = -1.0 / 42.0 + z * (1.0 / 216.0 + z * (-1.0 / 1320.0 + z / 9360.0));
    let near = 1.1283791670955126 * x * (1.0 + z * (-1.0 / 3.0 + z * (0.1 + z * tail)));
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let terms = -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429));
    let far = 1.0 - t * (0.254829592 + t * terms) * real_exp(-z);
    return select(with_sign_of(far, x), near, z < 0.4);
}

fn real_pow(x: f32, y: f32) -> f32 {
    let size = select(real_exp(y * real_log(abs(x))), 1.0, (y == 0.0) | (abs(x) == 1.0));
    let odd = floor(y * 0.5) * 2.0 != y;
    let of_negative = select(nan(), select(size, -size, odd), floor(y) == y);
    return select(size, of_negative, x < 0.0);
}

fn real_fmod(x: f32, y: f32) -> f32 {
    let a = abs(x);
    let b = abs(y);
    // The rounded quotient may be one out either way.
    var rest = fma(-floor(a / b), b, a);
    rest = select(rest, rest + b, rest < 0.0);
    rest = select(rest, rest - b, rest >= b);
    return with_sign_of(select(rest, a, a < b), x);
}
