use std::f32::consts::TAU;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::*;
use crate::kv::KvCode::{self, *};

const CODES: [KvCode; 5] = [Tq3, Tq4, Tq5, Tq6, Tq8];

fn normals(len: usize) -> Vec<f32> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(5);
    let mut normal = || (-2.0 * (1.0 - random.random::<f32>()).ln()).sqrt() * (TAU * random.random::<f32>()).cos();
    (0..len).map(|_| normal()).collect()
}

fn book(code: KvCode) -> &'static Codebook {
    Codebook::of(code).unwrap()
}

fn round_trip(code: KvCode, row: &[f32]) -> Vec<f32> {
    let mut codes = vec![0; row.len()];
    let scale = book(code).encode(row, &mut codes).to_f32();
    codes.into_iter().map(|each| scale * book(code).value(each)).collect()
}

fn energy(row: &[f32]) -> f32 {
    row.iter().map(|x| x * x).sum()
}

/// The mean squared error of a code on normal rows, over that of Lloyd-Max levels that are scaled by the norm alone.
fn error_over_lloyd_max(code: KvCode, dims: &[usize]) -> Vec<f64> {
    let (elements, levels) = (normals(1 << 17), lloyd_max::levels(code.bits()));
    let thresholds = Vec::from_iter(levels.windows(2).map(|pair| pair[0].midpoint(pair[1]) as f32));
    let plain = |row: &[f32]| {
        let rms = (energy(row) / row.len() as f32).sqrt();
        let nearest = |x: &f32| (levels[thresholds.partition_point(|&edge| edge < x.abs() / rms)] as f32).copysign(*x);
        let values = Vec::from_iter(row.iter().map(nearest));
        let scale = (energy(row) / energy(&values)).sqrt();
        values.iter().map(|value| value * scale).collect()
    };
    let error = |dim: usize, coder: &dyn Fn(&[f32]) -> Vec<f32>| -> f64 {
        elements.chunks(dim).flat_map(coder).zip(&elements).map(|(coded, x)| f64::from(coded - x).powi(2)).sum()
    };
    dims.iter().map(|&dim| error(dim, &|row| round_trip(code, row)) / error(dim, &plain)).collect()
}

#[test]
fn the_transform_is_the_signed_hadamard_matrix_and_has_an_inverse() {
    for (dim, size) in [(16, 16), (64, 64), (80, 16), (96, 32), (192, 64), (512, 512)] {
        assert_eq!(block(dim), size);
        let original = normals(dim);
        let mut row = original.clone();
        transform(&mut row, false);
        for (index, actual) in row.iter().enumerate() {
            let term = |at: usize| {
                let flips = (index & at & (size - 1)).count_ones() + (SIGNS[at / 32] >> (at % 32) & 1);
                if flips.is_multiple_of(2) { original[at] } else { -original[at] }
            };
            let expected = (index / size * size..).take(size).map(term).sum::<f32>() / (size as f32).sqrt();
            assert!((actual - expected).abs() < 1e-5, "element {index} of {dim}");
        }
        transform(&mut row, true);
        assert!(row.iter().zip(&original).all(|(back, x)| (back - x).abs() < 1e-5), "{dim}");
    }
}

#[test]
fn the_signs_spread_a_constant_row() {
    for dim in [64, 128, 256, 512] {
        let mut row = vec![1.0; dim];
        transform(&mut row, false);
        assert!(row.iter().all(|x| x.abs() < 4.0), "{dim}: {row:?}");
    }
}

/// The figures are from J. Max, "Quantizing for minimum distortion" (1960).
#[test]
fn the_generator_finds_the_published_quantizers() {
    for (actual, published) in lloyd_max::levels(3).into_iter().zip([0.2451, 0.7560, 1.344, 2.152]) {
        assert!((actual - published).abs() < 5e-4, "{actual} for {published}");
    }
    for (bits, published) in [(1, 0.3634), (2, 0.1175), (3, 0.03454), (4, 0.009497), (5, 0.002499)] {
        let actual = lloyd_max::distortion(&lloyd_max::levels(bits));
        assert!((actual / published - 1.0).abs() < 3e-3, "{actual} at {bits} bits");
    }
}

#[test]
fn levels_rise_symmetrically_and_tables_fit_seven_bits() {
    assert_eq!([F16, BF16].map(Codebook::of), [None; 2]);
    for (code, book) in CODES.map(|code| (code, book(code))) {
        let levels = Vec::from_iter((0..1 << code.bits()).map(|each: u32| book.level(each as u8)));
        assert!(levels.is_sorted_by(|low, high| low < high), "{code}");
        assert!(levels.iter().zip(levels.iter().rev()).all(|(&a, &b)| f32::from(a) + f32::from(b) == 2.0 * book.zero));
        assert_eq!(book.is_uniform(), levels.iter().zip(0u32..).all(|(&level, each)| u32::from(level) == each));
        assert!(book.is_uniform() || book.zero == 63.5, "{code}");
    }
}

#[test]
fn fitted_tables_beat_lloyd_max_with_a_plain_norm() {
    for code in [Tq3, Tq4] {
        let ratios = error_over_lloyd_max(code, &[64, 128, 256, 512]);
        assert!(ratios.iter().all(|&ratio| ratio < 1.0), "{code}: {ratios:?}");
    }
}

/// A longer row has a larger outlier for the grid to reach. A quarter of a bit is √2 times the error.
#[test]
fn grids_beat_lloyd_max_on_64_elements_and_lose_under_a_quarter_bit_on_more() {
    for code in [Tq5, Tq6, Tq8] {
        let ratios = error_over_lloyd_max(code, &[64, 128, 256, 512]);
        assert!(ratios[0] < 1.0 && ratios.iter().all(|&ratio| ratio < 2f64.sqrt()), "{code}: {ratios:?}");
    }
}

#[test]
fn extreme_rows_have_finite_codes_unless_they_are_not_finite() {
    for code in CODES {
        for size in [0.0, 1e-30, 1e-9] {
            assert!(round_trip(code, &[size; 64]).iter().all(|x| x.abs() < 1e-7), "{code} at {size}");
        }
        assert!(round_trip(code, &[1e6; 64]).iter().all(|&x| x.is_finite() && x > 1e4), "{code}");
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(round_trip(code, &[[bad; 16], [1.0; 16]].concat())[0] != 0.0, "{code} with {bad}");
        }
    }
}
