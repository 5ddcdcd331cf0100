//! The host's side of a step: it gives the new tokens their pages, moves pages, and uploads the tables.

use std::{iter::repeat, mem};

use flashweld_core::{kv::JOB_WORDS, require};

use super::{
    CacheConfig, CacheStep, KvCache, Layer, OP, SequenceId,
    config::Route,
    ledger::{Job, Moves, Part},
    tables::{Lengths, Uploader, words},
};
use crate::{Device, Error, NO_POSITION, Plan, Recode, Recoding, Result, Stream, View, ViewMut};

impl KvCache {
    /// Begins a step that appends so many tokens to each of some sequences. Every layer must then get them, through
    /// [`KvCache::append`] or [`KvCache::write`]. A step that is refused, as with [`Error::CacheFull`], changes nothing.
    ///
    /// It waits for the device only if the scratch has to grow. It cannot be captured, but the rest of a step can.
    pub fn begin(&mut self, stream: &Stream, step: CacheStep, appended: &[(SequenceId, usize)]) -> Result<()> {
        let parts = appended.iter().map(|&(sequence, tokens)| {
            let most = step.tokens;
            require!(OP, (1..=most).contains(&tokens), "the step appends 1 to {most} tokens to each, not {tokens}");
            let (slot, len) = (self.slot(sequence)?, self.len(sequence)?);
            Ok(Part { slot, tokens: len..len.saturating_add(tokens) })
        });
        self.start(stream, step, parts.collect::<Result<_>>()?)
    }

    /// Begins a step that appends nothing: each sequence's one token is its last, which layers may attend with, and
    /// may write again.
    pub fn revisit(&mut self, stream: &Stream, step: CacheStep, sequences: &[SequenceId]) -> Result<()> {
        require!(OP, step.tokens == 1, "a step that revisits has one token a sequence, not {}", step.tokens);
        let parts = sequences.iter().map(|&sequence| {
            let (slot, len) = (self.slot(sequence)?, self.len(sequence)?);
            require!(OP, len > 0, "{sequence} is empty, and has no last token");
            self.require_reach(sequence, len - 1)?;
            Ok(Part { slot, tokens: len - 1..len })
        });
        self.start(stream, step, parts.collect::<Result<_>>()?)
    }

    /// Begins a step of one more token for each sequence of the last step, which had one each too. The device must have
    /// added one to [`KvCache::positions_mut`], as [`crate::Sample`] does. It allocates and uploads nothing, unless a
    /// sequence enters a new page or the shape changes.
    pub fn advance(&mut self, stream: &Stream, step: CacheStep) -> Result<()> {
        require!(
            OP,
            self.can_advance && step.tokens == 1,
            "only a step of one token can follow another, and only while its sequences are not truncated or freed"
        );
        let shift = |part: &mut Part, start: usize| part.tokens = start..start + 1;
        let mut parts = mem::take(&mut self.parts);
        parts.iter_mut().for_each(|part| shift(part, part.tokens.end));
        let outcome = self.check(stream, step, &parts).and_then(|route| self.admit(stream, step, route, &parts));
        if outcome.is_err() {
            parts.iter_mut().for_each(|part| shift(part, part.tokens.start - 1));
        }
        self.parts = parts;
        outcome
    }

    /// The position of each row of such a step, or [`NO_POSITION`] for padding.
    pub fn positions(&self, step: CacheStep) -> Result<View<'_, u32>> {
        self.positions.slice(0..step.rows())
    }

    /// The same, for a kernel that moves them on before [`KvCache::advance`].
    pub fn positions_mut(&mut self, step: CacheStep) -> Result<ViewMut<'_, u32>> {
        self.positions.slice_mut(0..step.rows())
    }

    fn start(&mut self, stream: &Stream, step: CacheStep, parts: Vec<Part>) -> Result<()> {
        let route = self.check(stream, step, &parts)?;
        let mut slots: Vec<usize> = parts.iter().map(|part| part.slot).collect();
        slots.sort_unstable();
        require!(OP, slots.windows(2).all(|pair| pair[0] != pair[1]), "a sequence was given twice for one step");

        let last_step = self.uploaded.take();
        let admitted = self.admit(stream, step, route, &parts);
        if matches!(admitted, Err(Error::CacheFull { .. })) {
            self.uploaded = last_step;
        }
        admitted?;
        (self.parts, self.can_advance) = (parts, step.tokens == 1);
        let row = |part: &Part| part.tokens.clone().map(|at| at as u32).chain(repeat(NO_POSITION)).take(step.tokens);
        let mut uploader = Uploader { stream, words: &mut self.words };
        uploader.upload(&mut self.positions, step.rows(), self.parts.iter().flat_map(row))
    }

    fn check(&self, stream: &Stream, step: CacheStep, parts: &[Part]) -> Result<Route> {
        self.device.require_own(stream.device(), OP, "stream")?;
        require!(OP, !stream.is_capturing(), "a step must begin outside a graph");
        let (route, most, count) = (self.config.route(step)?, step.sequences, parts.len());
        require!(OP, (1..=most).contains(&count), "the step takes 1 to {most} sequences, not {count}");
        let (len, context) = (parts.iter().map(|part| part.tokens.end).fold(0, usize::max), self.config.context);
        require!(OP, len <= context, "{len} tokens do not fit in a context of {context}");
        require!(OP, len <= step.longest, "a sequence would have {len} tokens, and the step is for {}", step.longest);
        Ok(route)
    }

    fn admit(&mut self, stream: &Stream, step: CacheStep, route: Route, parts: &[Part]) -> Result<()> {
        let is_ready = |part| self.groups.iter().all(|group| group.ledger.is_ready(part));
        if self.uploaded != Some(step) || !parts.iter().all(is_ready) {
            let snapshots: Vec<_> = self.groups.iter().map(|group| group.ledger.snapshot(parts)).collect();
            if let Err(error) = self.place(stream, step, route, parts) {
                self.groups.iter_mut().zip(snapshots).for_each(|(group, snapshot)| group.ledger.restore(snapshot));
                return Err(error);
            }
        }
        for Part { slot, tokens } in parts {
            self.lengths[*slot] = tokens.end;
            // Later steps alone can reuse what this frees, and the stream runs them after this one.
            self.groups.iter_mut().for_each(|group| group.ledger.slide(*slot, tokens.end));
        }
        Ok(())
    }

    /// Changes the ledgers, and then the device if the pages suffice.
    fn place(&mut self, stream: &Stream, step: CacheStep, route: Route, parts: &[Part]) -> Result<()> {
        let moves: Vec<Moves> =
            self.groups.iter_mut().map(|group| group.ledger.admit(parts, route.is_staged())).collect();
        let needed = self.groups.iter().map(|group| group.ledger.counted().peak()).fold(0, usize::max);
        if needed > self.config.pages {
            return Err(Error::CacheFull { needed, capacity: self.config.pages });
        }
        self.prepare(stream, step)?;
        (self.uploaded, self.staged_layer) = (None, None);
        self.layers.iter_mut().for_each(|layer| layer.is_written = false);
        for (index, moves) in moves.iter().enumerate() {
            self.recode(stream, index, Recoding::Decode, &moves.reopened)?;
            self.copy(stream, index, &moves.unshared)?;
            self.recode(stream, index, Recoding::Encode, &moves.filled)?;
            let group = &mut self.groups[index];
            let lengths = Lengths::new(&self.config, step, route, self.config.pool_pages(group.ledger.window));
            let mut uploader = Uploader { stream, words: &mut self.words };
            group.tables.upload(&mut uploader, (step, route, lengths), &group.ledger, parts, moves)?;
        }
        self.uploaded = Some(step);
        Ok(())
    }

    /// Moves pages between the exact and the coded pools of each layer of a group.
    fn recode(&mut self, stream: &Stream, group: usize, recoding: Recoding, jobs: &[Job]) -> Result<()> {
        let Some([decode, encode]) = self.recoders.as_ref().filter(|_| !jobs.is_empty()) else { return Ok(()) };
        let len = self.jobs.len();
        Uploader { stream, words: &mut self.words }.upload(&mut self.jobs, len, words(jobs))?;
        for Layer { exact, coded, .. } in self.layers.iter_mut().filter(|layer| layer.group == group) {
            let coded = coded.as_mut().expect("a cache that recodes has coded pools");
            let (plan, source, target) =
                if recoding == Recoding::Encode { (encode, exact, coded) } else { (decode, coded, exact) };
            plan.run(stream, self.jobs.view(), source.views(), target.views_mut())?;
        }
        Ok(())
    }

    /// Copies exact pages within their pools, which one call of [`Recode`] cannot both read and write.
    fn copy(&mut self, stream: &Stream, group: usize, jobs: &[Job]) -> Result<()> {
        let bytes = self.config.heads.page_elements() * size_of::<u16>();
        for &[source, target, _] in jobs {
            let (low, high) = (source.min(target) as usize * bytes, source.max(target) as usize * bytes);
            let layers = self.layers.iter_mut().filter(|layer| layer.group == group);
            for pool in layers.flat_map(|layer| layer.exact.views_mut()) {
                let [below, above] = pool.split_at(high)?;
                let (below, above) = (below.slice(low..low + bytes)?, above.slice(0..bytes)?);
                let (source, target) = if source < target { (below, above) } else { (above, below) };
                stream.copy(source.as_view(), target)?;
            }
        }
        Ok(())
    }
}

/// The plans that reopen, and that close, a page of each sequence between steps, with the words of their list.
pub(super) fn recoders(device: &Device, config: &CacheConfig) -> Result<(Option<[Plan<Recode>; 2]>, usize)> {
    if !config.format.is_coded() {
        return Ok((None, 0));
    }
    let (jobs, heads, format) = (config.sequences, config.heads, config.format);
    let plan = |recoding| Recode { jobs, heads, format, recoding }.plan(device);
    let (decode, encode) = rayon::join(|| plan(Recoding::Decode), || plan(Recoding::Encode));
    Ok((Some([decode?, encode?]), jobs * JOB_WORDS))
}
