//! The launches before integer attention: each token's terms, and 4-bit codes widened to the bytes that matrix
//! instructions take.

use cubecl::prelude::*;
use flashweld_core::operand::Role;

use super::{Form, Place, Size, code_values, load_mean, own_mean, size};
use crate::kernels::{
    F4, Program,
    activations::dot4,
    collective::{Reduce, across_lanes, filled, unit},
    flash::terms::{MEANS, OFFSET, SCALE, SUM},
    operands::{operand, read},
    ptx,
    turbo::rotation::{has_quad, own_quad},
};

/// The terms of the queries or of the keys, by the form's index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Terms {
    pub form: Form,
    /// Whether either operand has zero points, and whether the other has means.
    pub zero_points: bool,
    pub other_means: bool,
    /// Its offsets, if only this operand is packed.
    pub offsets: Option<Role>,
}

impl Terms {
    fn of_keys(&self) -> bool {
        self.form.index == 1
    }
}

impl Program for Terms {
    fn name(&self) -> &'static str {
        "integer_terms"
    }

    fn expand(&self, scope: &Scope) {
        terms::expand(scope, *self);
    }
}

#[cube]
fn store_term(place: &Place, line: usize, value: f32, #[comptime] config: Terms) {
    let mut terms = operand::<f32>(comptime![if config.of_keys() { Role::ColumnTerms } else { Role::RowTerms }]);
    if place.exists && unit() % config.form.spread.lanes == 0 {
        terms[line * (size(Size::Rows) / size(Size::Heads)) + place.batch * size(Size::Tokens) + place.token] = value;
    }
}

#[cube]
fn terms(#[comptime] config: Terms) {
    let (form, spread, own) = comptime![(config.form, config.form.spread, config.form.spread.lane_quads())];
    let heads = size(Size::Heads);
    let (place, mut words) = (Place::of_team(form), Array::<u32>::new(own));
    ptx::take_turn(form.target);
    #[unroll]
    for index in 0..own {
        words[index] = place.load_codes(min(own_quad(index, spread), comptime![spread.quads() - 1]), form);
    }
    let (scale, zero) = place.load_scale(form);
    // A query's product with a mean includes its own mean, and so a key's must not.
    let mut quads =
        if comptime![config.of_keys()] { filled::<F4>(F4::new(0.0f32), own) } else { own_mean(&place, form) };
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..own {
        let word = words[index];
        if has_quad(index, spread) {
            let centred = code_values(word) - F4::new(zero);
            quads[index] = fma(centred, F4::new(scale), quads[index]);
            sum = dot4(if comptime![config.of_keys()] { centred } else { code_values(word) }, F4::new(scale), sum);
            if comptime![form.is_narrow()] {
                let mut widened = operand::<u32>(Role::Staged);
                if place.exists {
                    widened[place.row * comptime![spread.quads()] + own_quad(index, spread)] = word;
                }
            }
        }
    }
    store_term(&place, SCALE * heads + place.head, scale, config);
    if config.zero_points {
        store_term(&place, OFFSET * heads + place.head, -scale * zero, config);
        store_term(
            &place,
            SUM * heads + place.head,
            across_lanes::<f32>(sum, 1usize, spread.lanes, Reduce::Sum),
            config,
        );
    }
    if config.other_means {
        store_products(&quads, &place, config);
    }
}

/// A row's products with each mean of the other operand that it meets.
#[cube]
fn store_products(quads: &Array<F4>, place: &Place, #[comptime] config: Terms) {
    let (spread, of_keys) = comptime![(config.form.spread, config.of_keys())];
    let (heads, others, blocks) = (size(Size::Heads), size(Size::OtherHeads), size(Size::OtherBlocks));
    let group = if of_keys { others / heads } else { 1usize.runtime() };
    // A packed tensor has one mean for all the sequences.
    let mut batch = min(place.batch, size(Size::OtherBatch) - 1);
    if comptime![config.offsets.is_some()] {
        let mut end = size(Size::OtherBatch);
        while end - batch > 1 {
            let middle = (batch + end) / 2;
            let reached = read::<u32>(comptime![config.offsets.unwrap()], middle) as usize <= place.token;
            batch = select(reached, middle, batch);
            end = select(reached, end, middle);
        }
    }
    for pair in 0..group * blocks {
        let (other, block) = (place.head * others / heads + pair / blocks, pair % blocks);
        let mean = load_mean((batch * blocks + block) * others + other, comptime![1 - config.form.index], spread);
        let mut product = 0.0f32;
        #[unroll]
        for index in 0..comptime![spread.lane_quads()] {
            product = dot4(quads[index], mean[index], product);
        }
        let line = MEANS * heads + if of_keys { other * blocks + block } else { block * heads + place.head };
        store_term(place, line, across_lanes::<f32>(product, 1usize, spread.lanes, Reduce::Sum), config);
    }
}
