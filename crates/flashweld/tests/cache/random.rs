//! Random appends, truncations, forks and frees, against the plain model.

use std::collections::{BTreeMap, BTreeSet};

use flashweld::{CacheConfig, CacheStep, Dtype, Error, PAGE_TOKENS, SequenceId};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};

use crate::{
    model::{Model, used_pages},
    rig::{HEADS, Inputs, Rig, assert_refused},
};

const SEQUENCES: usize = 4;
const CONTEXT: usize = 900;
const CHUNK_TOKENS: usize = 200;
const SINKS: [f32; HEADS.query] = [0.5, -1.0, 2.0, 0.0];

struct Trial {
    rig: Rig,
    random: Xoshiro256PlusPlus,
    /// Each sequence's layers.
    models: BTreeMap<SequenceId, Vec<Model>>,
    /// The rarer things that have happened.
    seen: BTreeSet<&'static str>,
}

impl Trial {
    fn new(format: &str, windows: &[Option<usize>], pages: usize, seed: u64) -> Self {
        let config = CacheConfig {
            format: format.parse().unwrap(),
            windows: windows.into(),
            sequences: SEQUENCES,
            chunk_tokens: CHUNK_TOKENS,
            pages,
            ..CacheConfig::new(HEADS, 0, CONTEXT)
        };
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self { rig: Rig::new(config), random, models: BTreeMap::new(), seen: BTreeSet::new() }
    }

    fn used_pages(&self) -> Vec<usize> {
        let layers = 0..self.rig.cache.config().windows.len();
        layers.map(|layer| used_pages(self.models.values().map(|layers| &layers[layer]))).collect()
    }

    fn act(&mut self) {
        let mut ids: Vec<SequenceId> = self.models.keys().copied().collect();
        ids.shuffle(&mut self.random);
        let cache = &mut self.rig.cache;
        match self.random.random_range(if ids.is_empty() { 0..1 } else { 0..24 }) {
            0..3 if ids.len() == SEQUENCES => assert_refused(cache.fork(ids[0]), "already holds all"),
            0 => {
                let CacheConfig { format, windows, .. } = cache.config().clone();
                let layers = windows.into_iter().map(|window| Model::new(format, window));
                self.models.insert(cache.open().unwrap(), layers.collect());
            }
            1..3 => drop(self.models.insert(cache.fork(ids[0]).unwrap(), self.models[&ids[0]].clone())),
            3 => {
                cache.free(ids[0]).unwrap();
                self.models.remove(&ids[0]);
            }
            4..10 => self.truncate(ids[0]),
            10..15 => self.append(&ids[..1], 17..=CHUNK_TOKENS),
            kind => {
                let members = self.random.random_range(1..=ids.len());
                self.append(&ids[..members], if kind < 18 { 1..=1 } else { 2..=16 });
            }
        }
        assert_eq!(self.rig.cache.used_pages(), self.used_pages());
        self.models.iter().for_each(|(&id, layers)| assert_eq!(self.rig.cache.len(id), Ok(layers[0].len)));
    }

    fn truncate(&mut self, id: SequenceId) {
        let layers = self.models.get_mut(&id).unwrap();
        let len = layers[0].len;
        let len = match self.random.random_range(0..4) {
            0 => self.random.random_range(0..=len),
            1 => len.saturating_sub(self.random.random_range(0..=PAGE_TOKENS)),
            // To a page's edge, or just before it.
            kind => {
                let pages = (len / PAGE_TOKENS).saturating_sub(self.random.random_range(0..3));
                (pages * PAGE_TOKENS).saturating_sub(kind - 2)
            }
        };
        if layers.iter().all(|layer| layer.can_truncate(len)) {
            self.rig.cache.truncate(id, len).unwrap();
            layers.iter_mut().for_each(|layer| layer.truncate(len));
        } else {
            assert_refused(self.rig.cache.truncate(id, len), "has freed keys");
            self.seen.insert("past the window");
        }
    }

    fn append(&mut self, ids: &[SequenceId], tokens: std::ops::RangeInclusive<usize>) {
        let random = &mut self.random;
        let tokens = random.random_range(tokens);
        let parts = Vec::from_iter(ids.iter().map(|&id| (id, tokens.min(random.random_range(1..=2 * tokens)))));
        let longest = parts.iter().map(|(id, count)| self.models[id][0].len + count).max().unwrap();
        let step = CacheStep {
            scale: random.random_bool(0.2).then_some(0.3),
            soft_cap: random.random_bool(0.2).then_some(2.0),
            sinks: random.random_bool(0.2),
            unfused: random.random_bool(0.2),
            ..CacheStep::new(if tokens > 16 { 1 } else { SEQUENCES }, tokens, longest.min(CONTEXT))
        };
        if longest > CONTEXT {
            return assert_refused(self.rig.cache.begin(&self.rig.stream, step, &parts), "do not fit in a context");
        }
        let mut floats = |width: usize| (0..step.rows() * width).map(|_| random.random_range(-2.0..2.0)).collect();
        let inputs = Vec::from_iter(self.rig.cache.config().windows.iter().map(|_| HEADS.widths().map(&mut floats)));

        let before = self.models.clone();
        let expected = self.predict(step, &parts, &inputs);
        let (needed, capacity) = (self.used_pages().into_iter().max().unwrap(), self.rig.cache.config().pages);
        if needed > capacity {
            let full = Error::CacheFull { needed, capacity };
            assert_eq!(self.rig.cache.begin(&self.rig.stream, step, &parts), Err(full));
            self.seen.insert("full");
            if self.random.random_bool(0.9) {
                self.models = before;
                return;
            }
            self.rig.cache.reserve(&self.rig.stream, needed).unwrap();
        }
        self.rig.cache.begin(&self.rig.stream, step, &parts).unwrap();
        ids.iter().for_each(|id| self.models.get_mut(id).unwrap().iter_mut().for_each(Model::end_step));
        let actual = self.rig.run(step, &inputs, &SINKS).unwrap();

        // Flash attention rounds queries, probabilities and outputs to the cache's type, and the model rounds coded
        // pages to it. A page of 4 bits that is seen in the wrong form is off by a tenth.
        let format = self.rig.cache.config().format;
        let tolerance =
            if [format.keys, format.values].map(|code| code.dtype()) == [Dtype::BF16; 2] { 2e-2 } else { 3e-3 };
        for (layer, row, expected) in expected {
            let actual = &actual[layer][row * expected.len()..];
            let error: f64 = expected.iter().zip(actual).map(|(e, &a)| (e - f64::from(a)).powi(2)).sum();
            let error = (error / expected.iter().map(|e| e * e).sum::<f64>()).sqrt();
            assert!(error <= tolerance, "{format}: row {row} of layer {layer} is off by {error} in {step:?}");
        }
    }

    /// Appends to the model, and returns the attention of each layer and row, or in a chunk of a sample of rows.
    fn predict(
        &mut self,
        step: CacheStep,
        parts: &[(SequenceId, usize)],
        inputs: &[Inputs],
    ) -> Vec<(usize, usize, Vec<f64>)> {
        let mut expected = Vec::new();
        for (index, &(id, count)) in parts.iter().enumerate() {
            for (layer, model) in self.models.get_mut(&id).unwrap().iter_mut().enumerate() {
                for row in (index * step.tokens..).take(count) {
                    let [queries, keys, values] =
                        inputs[layer].each_ref().map(|all| all.chunks(all.len() / step.rows()).nth(row).unwrap());
                    self.seen.extend(model.push(&self.rig, [keys, values]).then_some("reopened"));
                    let is_at_an_edge = model.len % PAGE_TOKENS < 2 || row % step.tokens + 1 == count;
                    if is_at_an_edge || row % 16 == 0 || step.tokens <= 16 {
                        expected.push((layer, row, model.attend(step, queries, &SINKS)));
                    }
                }
            }
        }
        expected
    }
}

/// Runs trials with and without windows, and returns the rarer things that happened.
fn trials(format: &str) -> Vec<&'static str> {
    let layers: [(&[_], _); 3] = [(&[None, None], 10), (&[Some(70), None, Some(1)], 12), (&[Some(130)], 100)];
    let mut seen = BTreeSet::new();
    for (seed, (windows, pages)) in (0..).zip(layers) {
        let mut trial = Trial::new(format, windows, pages, seed);
        (0..400).for_each(|_| trial.act());
        seen.append(&mut trial.seen);
    }
    seen.into_iter().collect()
}

#[test]
fn sixteen_bit_caches_follow_the_model() {
    for format in ["f16", "bf16", "f16,bf16"] {
        assert_eq!(trials(format), ["full", "past the window"]);
    }
}

#[test]
fn coded_caches_follow_the_model() {
    for format in ["tq4", "tq8,tq3"] {
        assert_eq!(trials(format), ["full", "past the window", "reopened"]);
    }
}

#[test]
fn caches_with_one_coded_side_follow_the_model() {
    for format in ["tq4,f16", "bf16,tq4"] {
        assert_eq!(trials(format), ["full", "past the window", "reopened"]);
    }
}
