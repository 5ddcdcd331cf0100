//! The operations whose instructions differ most between sets, against scalar code, on each set that is present.

use std::array::from_fn;

use bytemuck::cast;
use flashweld_core::sampling::mix;

use super::*;

macro_rules! on_each_set {
    ($($check:ident),*) => {
        mod each_set {
            $(#[test]
            fn $check() {
                super::$check(crate::simd::Plain);
                #[cfg(target_arch = "x86_64")]
                {
                    crate::simd::Avx2::detect().map(super::$check);
                    crate::simd::Avx512::detect().map(super::$check);
                }
                #[cfg(target_arch = "aarch64")]
                {
                    crate::simd::Neon::<false>::detect().map(super::$check);
                    crate::simd::Neon::<true>::detect().map(super::$check);
                }
            })*
        }
    };
}
pub(crate) use on_each_set;

on_each_set!(dots_never_saturate, lanes_keep_their_order, max_passes_over_nan, exp_is_accurate);

fn dots_never_saturate<S: Simd>(simd: S) {
    for bits in [2, 3, 4, 5, 6, 8] {
        let largest = u8::MAX >> (8 - bits);
        let random = (from_fn(|at| mix(at as u32) as u8 & largest), from_fn(|at| mix(!at as u32) as i8));
        for (codes, factors) in [([largest; 256], [i8::MIN; 16]), ([largest; 256], [i8::MAX; 16]), random] {
            let expected = |values: [i32; 256]| -> Words {
                let product = |lane: usize, at: usize| values[at / 4 * 64 + lane * 4 + at % 4] * i32::from(factors[at]);
                from_fn(|lane| 7 + (0..16).map(|at| product(lane, at)).sum::<i32>())
            };
            let mut actual = [[simd.splat_int(7)]];
            simd.dots(bits, &mut actual, [&cast(codes)], [&cast(factors)]);
            assert_eq!(cast::<_, Words>(actual), expected(codes.map(i32::from)), "{bits} bits");
            if S::SIGNED_DOTS {
                let mut actual = [[simd.splat_int(7)]];
                simd.signed_dots(&mut actual, [&cast(codes)], [&cast(factors)]);
                assert_eq!(cast::<_, Words>(actual), expected(codes.map(|code| i32::from(code as i8))), "signed");
            }
        }
    }
}

fn lanes_keep_their_order<S: Simd>(simd: S) {
    let ramp = |start: f32| simd.load(&from_fn(|lane| start + lane as f32));
    let reduced = |reduction| simd.lanes(simd.reduce_each(reduction, from_fn(|index| ramp(index as f32))));
    assert_eq!(reduced(Reduction::Sum), from_fn(|index| (16 * index + 120) as f32));
    assert_eq!(reduced(Reduction::Largest), simd.lanes(ramp(15.0)));
    assert_eq!((simd.sum(ramp(1.0)), simd.largest(ramp(-20.0))), (136.0, -5.0));
    assert_eq!(simd.narrow(simd.round(ramp(-7.5))), [-8, -6, -6, -4, -4, -2, -2, 0, 0, 2, 2, 4, 4, 6, 6, 8]);
    assert_eq!(simd.lanes(simd.widen_f16(simd.lanes(ramp(-3.5)).map(f16::from_f32))), simd.lanes(ramp(-3.5)));
    let ties = ramp(2041.0);
    assert_eq!(simd.narrow_f16(ties), simd.lanes(ties).map(f16::from_f32));

    let picks: Words = from_fn(|lane| mix(lane as u32) as i32);
    for bits in [3, 4] {
        let table = simd.load(&from_fn(|lane| (lane % (1 << bits)) as f32));
        let permuted = simd.in_order(simd.permute(bits, table, cast(picks)));
        assert_eq!(simd.lanes(permuted), picks.map(|pick| pick.rem_euclid(1 << bits) as f32));
    }

    let bytes: [u8; LANES] = from_fn(|lane| 250 - 9 * lane as u8);
    assert_eq!(cast::<_, Words>(simd.widen_u8(bytes)), bytes.map(i32::from));
    let indices: [u8; 64] = from_fn(|at| mix(at as u32) as u8 % 16);
    assert_eq!(cast::<_, [u8; 64]>(simd.look_up(bytes, cast(indices))), indices.map(|index| bytes[usize::from(index)]));

    let words: [u32; LANES] = from_fn(|lane| mix(lane as u32));
    for (shift, bits) in [(0, 4), (4, 4), (2, 2), (6, 2)] {
        let fields = cast::<_, [u8; 64]>(words).map(|byte| byte >> shift & ((1 << bits) - 1));
        assert_eq!(cast::<_, [u8; 64]>(simd.byte_field(cast(words), shift, bits)), fields);
    }
    let [low, high] = simd.unzip(cast(words));
    let joined = simd.or(simd.widen_u16(low), simd.shift_left(simd.widen_u16(high), 16));
    assert_eq!(cast::<_, [u32; LANES]>(joined), words);
}

fn max_passes_over_nan<S: Simd>(simd: S) {
    let (nan, one) = (simd.splat(f32::NAN), simd.splat(1.0));
    assert_eq!([simd.lanes(simd.max(nan, one)), simd.lanes(simd.min(nan, one))], [[1.0; LANES]; 2]);
    assert!([simd.max(one, nan), simd.min(one, nan)].into_iter().flat_map(|lanes| simd.lanes(lanes)).all(f32::is_nan));
}

fn exp_is_accurate<S: Simd>(simd: S) {
    let exp = |x: f32| simd.lanes(simd.exp(simd.splat(x)))[LANES - 1];
    for x in (-8700..8800).map(|step| step as f32 / 100.0) {
        assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "e^{x} is not {}", exp(x));
    }
    assert_eq!([f32::NEG_INFINITY, -88.0, 0.0, 89.0].map(exp), [0.0, 0.0, 1.0, f32::INFINITY]);
    assert!(exp(f32::NAN).is_nan());
}
