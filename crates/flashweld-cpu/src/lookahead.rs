//! Fetches the next projection's weights while a thread would otherwise wait.
//!
//! Decoding is bound by what each core can draw from memory, so time without a request in flight is lost.

use std::ops::Range;

use crate::{memory::LINE, simd::prefetch_range};

/// The most that a thread fetches from one matrix: it has to stay in the core's second-level cache.
const MAX_BYTES: usize = 128 << 10;
/// About as much as a core can have on its way without stalling.
const START_BYTES: usize = 4 << 10;
/// What is fetched from each matrix between two looks at whether the wait is over.
const STRIDE: usize = 4 * LINE;

/// The matrices of a step that is still to come. The addresses are only ever prefetched.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Forecast {
    pub matrices: [Tiles; 3],
    pub items: usize,
    pub item_bytes: usize,
}

/// A matrix whose tiles are read by consecutive items.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Tiles {
    pub address: usize,
    pub tile_bytes: usize,
    pub first_item: usize,
    pub count: usize,
}

/// One thread's progress through a forecast.
#[derive(Default)]
pub(crate) struct Lookahead {
    forecast: Forecast,
    addresses: [Range<usize>; 3],
}

impl Lookahead {
    /// Aims at the start of `share`, unless this forecast is already being followed.
    pub fn follow(&mut self, forecast: &Forecast, share: impl FnOnce() -> Range<usize>) {
        if self.forecast == *forecast {
            return;
        }
        let share = share();
        let end = share.end.min(share.start + 1 + MAX_BYTES / forecast.item_bytes.max(1));
        self.forecast = *forecast;
        self.addresses = forecast.matrices.map(|Tiles { address, tile_bytes, first_item, count }| {
            let address_of = |item: usize| address + item.saturating_sub(first_item).min(count) * tile_bytes;
            address_of(share.start)..address_of(end).min(address_of(share.start) + MAX_BYTES)
        });
    }

    /// Fetches the first bytes, for a thread that may have no time to wait.
    pub fn start(&mut self) {
        (0..START_BYTES / STRIDE).for_each(|_| _ = self.advance());
    }

    /// Fetches a little more, and says whether there was any.
    pub fn advance(&mut self) -> bool {
        let mut fetched = false;
        for addresses in self.addresses.iter_mut().filter(|addresses| addresses.start < addresses.end) {
            prefetch_range(addresses.start, STRIDE);
            (addresses.start, fetched) = (addresses.start + STRIDE, true);
        }
        fetched
    }
}
