use std::ops::Range;

use rand::{Rng, RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use rayon::prelude::*;

use crate::Float;

/// Random data that a seed fixes, on any machine.
pub struct Random(Xoshiro256PlusPlus);

impl Random {
    /// Starts from a seed.
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// A whole number in a range.
    pub fn within(&mut self, range: Range<usize>) -> usize {
        self.0.random_range(range)
    }

    /// One of `choices`.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..choices.len())]
    }

    /// A bell-shaped number of mean 0 and variance 1, from -3 to 3.
    pub fn bell(&mut self) -> f32 {
        let bits = self.0.next_u64();
        let part = |shift: u32| (bits >> shift) as u32 & 0x1F_FFFF;
        (part(0) + part(21) + part(42)) as f32 / (1 << 20) as f32 - 3.0
    }

    /// Many of [`Random::bell`].
    pub fn bells(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.bell()).collect()
    }

    /// Many standard normal numbers, made fast by drawing them from a table of 65,536.
    pub fn normals<T: Float>(&mut self, len: usize) -> Vec<T> {
        let mut normal = |_| {
            let [radius, turn] = [(); 2].map(|()| self.0.random_range(f32::EPSILON..1.0));
            T::nearest((-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * turn).cos())
        };
        let table: Vec<T> = (0..=u16::MAX).map(&mut normal).collect();
        let mut values = bytemuck::zeroed_vec(len);
        self.fill_chunks(&mut values, 1 << 20, |random, _, chunk| {
            for four in chunk.chunks_mut(4) {
                let indices: [u16; 4] = bytemuck::cast(random.0.next_u64());
                four.iter_mut().zip(indices).for_each(|(value, index)| *value = table[usize::from(index)]);
            }
        });
        values
    }

    /// A number of either sign whose size is from 0.5 to 1.5.
    pub fn factor(&mut self) -> f32 {
        self.0.random_range(0.5..1.5) * self.pick(&[-1.0, 1.0])
    }

    /// Overwrites every byte.
    pub fn fill<T: bytemuck::Pod>(&mut self, values: &mut [T]) {
        self.0.fill_bytes(bytemuck::cast_slice_mut(values));
    }

    /// The numbers below `len`, in a random order.
    pub fn permutation(&mut self, len: usize) -> Vec<u32> {
        let mut numbers: Vec<u32> = (0..len as u32).collect();
        numbers.shuffle(&mut self.0);
        numbers
    }

    /// Calls `fill` on all cores with the index and the elements of each chunk, and with a generator for it.
    pub fn fill_chunks<T: Send>(
        &mut self,
        values: &mut [T],
        chunk_len: usize,
        fill: impl Fn(&mut Self, usize, &mut [T]) + Sync,
    ) {
        let seed = self.0.next_u64();
        let chunks = values.par_chunks_mut(chunk_len).enumerate();
        chunks.for_each(|(index, chunk)| fill(&mut Self::new(seed ^ index as u64), index, chunk));
    }
}
