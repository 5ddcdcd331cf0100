//! Which probabilities dropout keeps. It is a hash of the seed and of a score's place, so both passes, and all devices, agree.

/// The multipliers of [`mix`].
pub const MIX_FACTORS: [u32; 2] = [0x7FEB_352D, 0x846C_A68B];
/// 2³² over the golden ratio, which spreads consecutive keys over the words.
pub const KEY_STEP: u32 = 0x9E37_79B9;

/// A permutation of the words, in which each bit changes every other about half of the time.
#[inline(always)]
pub const fn mix(word: u32) -> u32 {
    let word = (word ^ (word >> 16)).wrapping_mul(MIX_FACTORS[0]);
    let word = (word ^ (word >> 15)).wrapping_mul(MIX_FACTORS[1]);
    word ^ (word >> 16)
}

/// What all the keys of one query of one head share. Queries and keys count from their sequence's start.
#[inline(always)]
pub const fn row_word(seed: [u32; 2], sequence: u32, head: u32, query: u32) -> u32 {
    mix(mix(mix(mix(mix(seed[0]) ^ seed[1]) ^ sequence) ^ head) ^ query)
}

/// The least hash that is kept, when each probability is dropped with this chance.
pub fn threshold(chance: f32) -> u32 {
    (f64::from(chance) * 4_294_967_296.0) as u32
}

/// Whether a key's probability is kept, and so divided by one minus the chance.
#[inline(always)]
pub const fn keeps(row_word: u32, key: u32, threshold: u32) -> bool {
    mix(row_word ^ key.wrapping_mul(KEY_STEP)) >= threshold
}
