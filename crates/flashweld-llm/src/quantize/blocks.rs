//! Encoders of ggml's blocks of 32 weights. Each fills a block of zeros.

use flashweld::f16;

/// Q4_0 and Q5_0: the weight of largest magnitude gets code 0, and zero gets the middle code.
pub(super) fn symmetric<const BITS: u32>(weights: &[f32], block: &mut [u8]) {
    let middle = (1 << (BITS - 1)) as f32;
    let scale = extreme(weights) / -middle;
    put_half(block, 0, scale);
    let inverse = reciprocal(scale);
    put_codes::<BITS>(&mut block[2..], |column| weights[column] * inverse + (middle + 0.5));
}

/// Q4_1 and Q5_1: the codes span the block's range.
pub(super) fn affine<const BITS: u32>(weights: &[f32], block: &mut [u8]) {
    let (lowest, highest) = range(weights);
    let scale = (highest - lowest) / ((1 << BITS) - 1) as f32;
    put_half(block, 0, scale);
    put_half(block, 2, lowest);
    let inverse = reciprocal(scale);
    put_codes::<BITS>(&mut block[4..], |column| (weights[column] - lowest) * inverse + 0.5);
}

pub(super) fn q8_0(weights: &[f32], block: &mut [u8]) {
    let scale = extreme(weights).abs() / 127.0;
    put_half(block, 0, scale);
    let inverse = reciprocal(scale);
    for (code, weight) in block[2..].iter_mut().zip(weights) {
        // Halves round away from zero, without the library call that `round` is.
        let level = weight * inverse;
        *code = (level + 0.5f32.next_down().copysign(level)) as i8 as u8;
    }
}

/// Stores the whole part of each level: fifth bits in a word, then column `i` and `i + 16` in each byte.
fn put_codes<const BITS: u32>(bytes: &mut [u8], level: impl Fn(usize) -> f32) {
    let codes: [u8; 32] = std::array::from_fn(|column| (level(column) as u8).min((1 << BITS) - 1));
    let (fifth_bits, nibbles) = bytes.split_at_mut(bytes.len() - 16);
    for (byte, eight) in fifth_bits.iter_mut().zip(codes.chunks(8)) {
        *byte = eight.iter().rfold(0, |bits, code| bits << 1 | code >> 4);
    }
    put_nibbles(nibbles, &codes);
}

/// Pairs the low four bits of the first half of `codes` with those of the second half.
pub(super) fn put_nibbles(bytes: &mut [u8], codes: &[u8]) {
    let (first, second) = codes.split_at(codes.len() / 2);
    for ((byte, low), high) in bytes.iter_mut().zip(first).zip(second) {
        *byte = low & 15 | high << 4;
    }
}

/// Stores an f16, and returns the value that a reader will see.
pub(super) fn put_half(block: &mut [u8], offset: usize, value: f32) -> f32 {
    let half = f16::from_f32(value);
    block[offset..offset + 2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

/// The first value of largest magnitude.
pub(super) fn extreme(values: &[f32]) -> f32 {
    // As integers, floats of one sign sort by magnitude, and their maximum is found with vectors.
    let largest =
        |sign: u32| values.iter().fold(0, |largest, value| (value.to_bits() ^ sign).cast_signed().max(largest));
    let [positive, negative] = [0, 1 << 31].map(|sign| f32::from_bits(largest(sign).cast_unsigned()));
    if positive == negative && positive > 0.0 {
        return values.iter().copied().find(|value| value.abs() == positive).unwrap_or(positive);
    }
    if negative > positive { -negative } else { positive }
}

pub(super) fn range(values: &[f32]) -> (f32, f32) {
    values.iter().fold((f32::MAX, f32::MIN), |(lowest, highest), &value| {
        (if value < lowest { value } else { lowest }, if value > highest { value } else { highest })
    })
}

/// A scale of zero gives every weight the code of zero.
pub(super) fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}
