//! Encoders of ggml's K-quant blocks of 256 weights. Each group's scale is fitted by weighted least squares, over a
//! few candidate roundings, and is then itself quantized against the block's scale.

use std::array::from_fn;

use super::blocks::{extreme, put_half, put_nibbles, range, reciprocal};

/// A group whose weights are all smaller than this is zero.
const NEGLIGIBLE: f32 = 1e-15;

/// Q4_K and Q5_K: eight groups of 32, with `weight = scale * code - offset`.
pub(super) fn affine<const BITS: u32>(weights: &[f32], block: &mut [u8]) {
    let (groups, top) = (weights.as_chunks::<32>().0, ((1 << BITS) - 1) as f32);
    let (first_stretch, candidates) = if BITS == 4 { (-1.0, 21) } else { (-0.5, 16) };
    let fits: [_; 8] = from_fn(|group| fit_line(&groups[group], top, first_stretch, candidates));

    // Scales, then offsets, become 6-bit multiples of an f16.
    let [(scale_unit, scales), (offset_unit, offsets)] = [0, 1].map(|term| {
        let largest = fits.iter().fold(0.0f32, |largest, fit| largest.max(fit[term]));
        let multiples = fits.map(|fit| nearest(63.0 * reciprocal(largest) * fit[term], 0.0, 63.0) as u8);
        (put_half(block, 2 * term, largest / 63.0), multiples)
    });
    for group in 0..4 {
        block[4 + group] = scales[group] | scales[group + 4] >> 4 << 6;
        block[8 + group] = offsets[group] | offsets[group + 4] >> 4 << 6;
        block[12 + group] = scales[group + 4] & 15 | offsets[group + 4] << 4;
    }

    let codes: [u8; 256] = from_fn(|column| {
        let scale = scale_unit * f32::from(scales[column / 32]);
        let offset = offset_unit * f32::from(offsets[column / 32]);
        if scale == 0.0 { 0 } else { nearest((weights[column] + offset) / scale, 0.0, top) as u8 }
    });
    let (fifth_bits, nibbles) = block[16..].split_at_mut((BITS as usize - 4) * 32);
    put_high_bits::<1>(fifth_bits, &codes);
    nibbles.chunks_mut(32).zip(codes.chunks(64)).for_each(|(bytes, codes)| put_nibbles(bytes, codes));
}

/// Q6_K: sixteen groups of 16, with `weight = scale * (code - 32)`.
pub(super) fn q6_k(weights: &[f32], block: &mut [u8]) {
    let fits: [f32; 16] = from_fn(|group| fit_scale(&weights.as_chunks().0[group]));
    let largest = extreme(&fits);
    if largest.abs() < NEGLIGIBLE {
        return;
    }
    let inverse_unit = -128.0 / largest;
    let unit = put_half(block, 208, inverse_unit.recip());
    let scales = fits.map(|fit| nearest(inverse_unit * fit, -128.0, 127.0));
    block[192..208].copy_from_slice(&scales.map(|scale| scale as i8 as u8));

    let codes: [u8; 256] = from_fn(|column| {
        let scale = unit * scales[column / 16];
        if scale == 0.0 { 32 } else { (nearest(weights[column] / scale, -32.0, 31.0) + 32.0) as u8 }
    });
    for (half, codes) in codes.chunks(128).enumerate() {
        put_nibbles(&mut block[64 * half..][..64], codes);
        put_high_bits::<2>(&mut block[128 + 32 * half..][..32], codes);
    }
}

/// Gathers into byte `i` the bits above the nibble of codes `i`, `i + 32`, and so on.
fn put_high_bits<const WIDTH: u32>(bytes: &mut [u8], codes: &[u8]) {
    for (column, byte) in bytes.iter_mut().enumerate() {
        *byte = codes.chunks(32).rfold(0, |bits, group| bits << WIDTH | group[column] >> 4);
    }
}

/// The scale and offset that serve a group best, where an error counts more on a large weight.
fn fit_line(weights: &[f32; 32], top: f32, first_stretch: f32, candidates: u8) -> [f32; 2] {
    let root_mean_square = (sum::<32>(|i| weights[i] * weights[i]) / 32.0).sqrt();
    let importance = weights.map(|weight| root_mean_square + weight.abs());
    let (lowest, highest) = range(weights);
    let mut floor = lowest.min(0.0);
    if highest == floor {
        return [0.0, -floor];
    }
    let round = |floor: f32, levels: f32| {
        let inverse = levels / (highest - floor);
        weights.map(|weight| nearest(inverse * (weight - floor), 0.0, top))
    };
    let error = |codes: &[f32; 32], scale: f32, floor: f32| {
        sum::<32>(|i| importance[i] * (scale * codes[i] + floor - weights[i]).powi(2))
    };
    let (total, weight_sum) = (sum::<32>(|i| importance[i]), sum::<32>(|i| importance[i] * weights[i]));

    let mut scale = (highest - floor) / top;
    let mut least_error = error(&round(floor, top), scale, floor);
    for candidate in 0..candidates {
        let codes = round(floor, top + first_stretch + 0.1 * f32::from(candidate));
        let code_sum = sum::<32>(|i| importance[i] * codes[i]);
        let square_sum = sum::<32>(|i| importance[i] * codes[i] * codes[i]);
        let product_sum = sum::<32>(|i| importance[i] * codes[i] * weights[i]);
        let determinant = total * square_sum - code_sum * code_sum;
        if determinant <= 0.0 {
            continue;
        }
        // The format has no positive floor, so such a line is fitted through zero.
        let line = match (square_sum * weight_sum - code_sum * product_sum) / determinant {
            intercept if intercept > 0.0 => (product_sum / square_sum, 0.0),
            intercept => ((total * product_sum - weight_sum * code_sum) / determinant, intercept),
        };
        let line_error = error(&codes, line.0, line.1);
        if line_error < least_error {
            (least_error, (scale, floor)) = (line_error, line);
        }
    }
    [scale, -floor]
}

/// The scale that serves a Q6_K group best, where an error counts as the square of its weight.
fn fit_scale(weights: &[f32; 16]) -> f32 {
    let largest = extreme(weights);
    if largest.abs() < NEGLIGIBLE {
        return 0.0;
    }
    let (mut scale, mut most_explained) = (0.0, 0.0);
    for stretch in -9..=9i8 {
        let inverse = -(32.0 + 0.1 * f32::from(stretch)) / largest;
        let codes = weights.map(|weight| nearest(inverse * weight, -32.0, 31.0));
        let product_sum = sum::<16>(|i| weights[i] * weights[i] * weights[i] * codes[i]);
        let square_sum = sum::<16>(|i| weights[i] * weights[i] * codes[i] * codes[i]);
        let fitted = product_sum / square_sum;
        if fitted * product_sum > most_explained {
            (scale, most_explained) = (fitted, fitted * product_sum);
        }
    }
    scale
}

/// Rounds to the nearest integer within bounds. The addition rounds, and needs no SSE4 or library call to do so.
fn nearest(value: f32, lowest: f32, highest: f32) -> f32 {
    const SHIFT: f32 = (3 << 22) as f32;
    value.clamp(lowest, highest) + SHIFT - SHIFT
}

/// Adds in four lanes, so that the compiler may use vectors.
fn sum<const N: usize>(term: impl Fn(usize) -> f32) -> f32 {
    (0..N / 4).fold([0.0; 4], |lanes: [f32; 4], quad| from_fn(|lane| lanes[lane] + term(4 * quad + lane))).iter().sum()
}
