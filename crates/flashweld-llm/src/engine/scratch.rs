//! The buffers that all of a session's passes share. Each pass uses the start of a buffer.

use flashweld::{Buffer, Device, Workspace};

use super::{Model, pass::Sizes, plans::Plans};
use crate::{Config, Result};

/// What the host tells a pass.
pub(super) struct Inputs {
    pub ids: Buffer<u32>,
    pub seeds: Buffer<u32>,
}

/// What a pass computes in.
pub(super) struct Scratch {
    pub room: Room,
    pub hidden: Buffer<f32>,
    /// The row of `hidden` that [`Job::Finish`](super::pass::Job::Finish) goes on with.
    pub last_hidden: Buffer<f32>,
    pub logits: Buffer<f32>,
    pub queries: Buffer<f32>,
    pub attended: Buffer<f32>,
    pub gated: Buffer<f32>,
    /// K and V on their way to the head norms.
    pub raw_kv: [Buffer<f32>; 2],
    /// What a block gives, on its way to its post-norm.
    pub branch: Buffer<f32>,
    pub workspace: Workspace,
}

/// The size of a [`Scratch`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Room {
    rows: usize,
    logit_rows: usize,
    workspace_bytes: usize,
}

impl Inputs {
    pub fn new(device: &Device, sizes: Sizes) -> Result<Self> {
        let ids = Buffer::zeros(device, sizes.sequences.max(sizes.chunk_tokens))?;
        Ok(Self { ids, seeds: Buffer::zeros(device, sizes.sequences)? })
    }

    pub fn bytes(&self) -> usize {
        (self.ids.len() + self.seeds.len()) * size_of::<u32>()
    }
}

impl Room {
    /// Enough for these plans too.
    pub fn with(self, plans: &Plans) -> Self {
        Self {
            rows: self.rows.max(plans.pass.rows),
            logit_rows: self.logit_rows.max(if plans.pass.has_logits() { plans.pass.rows } else { 0 }),
            workspace_bytes: self.workspace_bytes.max(plans.workspace_bytes()),
        }
    }
}

impl Scratch {
    pub fn new(model: &Model, room: Room) -> Result<Self> {
        let zeros = |len| Buffer::zeros(&model.device, len);
        let [hidden, last_hidden, logits, queries, attended, gated, keys, values, branch] =
            Self::lengths(&model.config, room.rows, room.logit_rows);
        Ok(Self {
            room,
            hidden: zeros(hidden)?,
            last_hidden: zeros(last_hidden)?,
            logits: zeros(logits)?,
            queries: zeros(queries)?,
            attended: zeros(attended)?,
            gated: zeros(gated)?,
            raw_kv: [zeros(keys)?, zeros(values)?],
            branch: zeros(branch)?,
            workspace: Workspace::new(&model.device, room.workspace_bytes)?,
        })
    }

    /// The floats of each buffer, in the order of the fields.
    pub fn lengths(config: &Config, rows: usize, logit_rows: usize) -> [usize; 9] {
        let (hidden, [queries, keys, _]) = (rows * config.hidden, config.heads.widths().map(|width| rows * width));
        let raw = if config.architecture.head_norms { keys } else { 0 };
        let branch = if config.architecture.post_norms { hidden } else { 0 };
        let (logits, gated) = (logit_rows * config.vocabulary, rows * config.feed_forward);
        [hidden, config.hidden, logits, queries, queries, gated, raw, raw, branch]
    }

    pub fn bytes(&self, config: &Config) -> usize {
        let Room { rows, logit_rows, workspace_bytes } = self.room;
        Self::lengths(config, rows, logit_rows).iter().sum::<usize>() * size_of::<f32>() + workspace_bytes
    }
}
