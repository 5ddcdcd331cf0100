//! A plain model of one sequence in one layer: every page is a value, and sharing one is sharing its `Rc`.

use std::{collections::HashSet, rc::Rc};

use flashweld::{CacheStep, Dtype, EXACT_ROLLBACK, KvFormat, PAGE_TOKENS, Side, bf16, f16};

use crate::rig::{HEADS, Rig};

/// The 16-bit keys and values of a page, by head, token and dimension.
type Rows = [Vec<u16>; 2];

#[derive(Clone)]
struct Page {
    exact: Option<Rc<Rows>>,
    coded: Option<Rc<Rows>>,
}

#[derive(Clone)]
pub struct Model {
    format: KvFormat,
    window: Option<usize>,
    pages: Vec<Page>,
    pub len: usize,
    /// The most tokens that it has had since it was last empty.
    peak: usize,
    /// The pages at the start that count as freed.
    dropped: usize,
}

/// The pages that some sequences take together.
pub fn used_pages<'a>(sequences: impl Iterator<Item = &'a Model>) -> usize {
    let mut distinct = HashSet::new();
    for model in sequences {
        for (index, page) in model.pages.iter().enumerate().skip(model.dropped) {
            let counted = if model.format.is_coded() { &page.coded } else { &page.exact };
            // The first tokens have a page of their own.
            let parts = 1 + usize::from(model.format.is_coded() && index == 0);
            distinct.extend(counted.iter().flat_map(|rows| (0..parts).map(|part| (Rc::as_ptr(rows), part))));
        }
    }
    distinct.len()
}

impl Model {
    pub fn new(format: KvFormat, window: Option<usize>) -> Self {
        Self { format, window, pages: Vec::new(), len: 0, peak: 0, dropped: 0 }
    }

    fn first_key(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    pub fn can_truncate(&self, len: usize) -> bool {
        let reaches = len == 0 || self.first_key(len) >= self.dropped * PAGE_TOKENS;
        assert!(reaches || len + EXACT_ROLLBACK < self.peak);
        reaches
    }

    pub fn truncate(&mut self, len: usize) {
        self.pages.truncate(len.div_ceil(PAGE_TOKENS));
        if let Some(last) = self.pages.last_mut().filter(|last| last.exact.is_some()) {
            last.coded = None;
        }
        (self.len, self.dropped) = (len, self.dropped.min(self.pages.len()));
        self.peak = if len == 0 { 0 } else { self.peak };
    }

    /// Appends a token, and says whether a coded page had to be reopened for it.
    pub fn push(&mut self, rig: &Rig, token: [&[f32]; 2]) -> bool {
        let (index, row) = (self.len / PAGE_TOKENS, self.len % PAGE_TOKENS);
        if row == 0 {
            if self.format.is_coded() {
                if let Some(Page { exact: Some(exact), coded }) = self.pages.last_mut() {
                    *coded = Some(Rc::new(rig.round_trip(self.format, (**exact).clone(), index == 1)));
                }
                self.pages.iter_mut().rev().skip(1).for_each(|page| page.exact = None);
            }
            let empty = [(); 2].map(|()| vec![0; HEADS.page_elements()]);
            self.pages.push(Page { exact: Some(Rc::new(empty)), coded: None });
        }
        let Page { exact, coded } = &mut self.pages[index];
        let is_reopened = exact.is_none();
        assert!(!is_reopened || self.len + EXACT_ROLLBACK < self.peak);
        let rows = Rc::make_mut(exact.get_or_insert_with(|| Rc::new((*coded.take().unwrap()).clone())));
        for (side, (rows, floats)) in Side::BOTH.into_iter().zip(rows.iter_mut().zip(token)) {
            let is_bf16 = self.format.code(side).dtype() == Dtype::BF16;
            for (at, &float) in floats.iter().enumerate() {
                rows[(at / HEADS.dim * PAGE_TOKENS + row) * HEADS.dim + at % HEADS.dim] =
                    if is_bf16 { bf16::from_f32(float).to_bits() } else { f16::from_f32(float).to_bits() };
            }
        }
        self.len += 1;
        self.peak = self.peak.max(self.len);
        is_reopened
    }

    pub fn end_step(&mut self) {
        self.dropped = self.dropped.max(self.first_key(self.len.saturating_sub(EXACT_ROLLBACK + 1)) / PAGE_TOKENS);
    }

    /// The attention of the last token, for all its heads.
    pub fn attend(&self, step: CacheStep, queries: &[f32], sinks: &[f32]) -> Vec<f64> {
        let (dim, position) = (HEADS.dim, self.len - 1);
        let vector = |side: Side, head: usize, key: usize| {
            let Page { exact, coded } = &self.pages[key / PAGE_TOKENS];
            let is_exact = !self.format.is_coded() || key / PAGE_TOKENS == position / PAGE_TOKENS;
            let rows = &if is_exact { exact } else { coded }.as_ref().unwrap()[side as usize];
            let is_bf16 = self.format.code(side).dtype() == Dtype::BF16;
            let bits = &rows[(head / HEADS.group() * PAGE_TOKENS + key % PAGE_TOKENS) * dim..][..dim];
            bits.iter()
                .map(move |&bits| if is_bf16 { bf16::from_bits(bits).to_f64() } else { f16::from_bits(bits).to_f64() })
        };
        let scale = step.scale.map_or((dim as f64).sqrt().recip(), f64::from);
        let one_head = |(head, query): (usize, &[f32])| {
            let (mut sums, mut total) = (vec![0.0; dim], if step.sinks { f64::from(sinks[head]).exp() } else { 0.0 });
            for key in self.first_key(position)..=position {
                let score =
                    scale * vector(Side::Keys, head, key).zip(query).map(|(k, &q)| k * f64::from(q)).sum::<f64>();
                let weight = step.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp();
                sums.iter_mut().zip(vector(Side::Values, head, key)).for_each(|(sum, value)| *sum += weight * value);
                total += weight;
            }
            sums.into_iter().map(move |sum| sum / total)
        };
        queries.chunks(dim).enumerate().flat_map(one_head).collect()
    }
}
