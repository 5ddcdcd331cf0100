//! Chooses the shape of the tiled projection kernel, by a model of its time.

use flashweld_core::{
    Result,
    attention::Dtype,
    layout::{Layout, TILE_ROWS},
    op::{InputForm, Projection, Rounding, Tiling},
    operand::{COUNTER_BYTES, Role},
    require,
};

use super::{Launch, Schedule, Scratch};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS,
        epilogue::Ending,
        operands::Setting,
        ptx::{PAIR, warpgroup::BOX_COLUMNS},
        tiled::{
            Operand, STEP_COLUMNS, STRETCH_COLUMNS, Tiled,
            stage::{self, Form, Stage},
            work,
        },
    },
};

/// The rows of a tile, as consumer warps and the slabs of each.
const HEIGHTS: [(usize, usize); 4] = [(4, 1), (8, 1), (12, 1), (8, 2)];
const WIDTHS: [usize; 8] = [8, 16, 32, 64, 128, 160, 192, 256];
/// From this width on, pairs of cubes share their activations.
const PAIRED_TOKENS: usize = 128;
const FEW_TOKENS: usize = 32;
const MAX_STAGES: usize = 8;
/// The shared memory that is left for the cubes that stage the next call's activations, so that they can start early.
const STAGING_BYTES: usize = 4 << 10;

/// A kernel, and how the cubes divide a call.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    config: Tiled,
    tokens: usize,
    sharers: usize,
}

/// Every way worth timing, the one that should be fastest first. There is none if the tiled kernel cannot do the job.
pub(super) fn choices(projection: &Projection, target: Target) -> Vec<Choice> {
    let tokens = projection.tokens;
    let whole = tokens.next_power_of_two().clamp(WIDTHS[0], WIDTHS[WIDTHS.len() - 1]);
    // A narrower tile decodes the weights again, which only pays where multiplying costs more than that.
    let widths = WIDTHS.into_iter().filter(|width| (whole.min(64)..=whole).contains(width));
    let configs = widths.flat_map(|width| HEIGHTS.map(|height| configure(projection, height, width, target))).flatten();
    let mut choices: Vec<_> = configs.flat_map(|config| Choice { config, tokens, sharers: 1 }.divisions()).collect();
    choices.sort_by(|a, b| a.clocks().total_cmp(&b.clocks()));
    choices
}

/// The choice that a descriptor forces.
pub(super) fn forced(projection: &Projection, tiling: Tiling, target: Target) -> Result<Choice> {
    let height = HEIGHTS.into_iter().find(|(warps, slabs)| warps * slabs * TILE_ROWS == tiling.rows);
    let config = height
        .filter(|_| WIDTHS.contains(&tiling.tokens))
        .and_then(|height| configure(projection, height, tiling.tokens, target));
    let choice = config.map(|config| Choice { config, tokens: projection.tokens, sharers: tiling.sharers });
    let choice = choice.filter(|choice| choice.sharer_range().contains(&choice.sharers));
    require!("matmul", choice.is_some(), "this GPU has no kernel with {tiling:?} for these matrices");
    Ok(choice.expect("it was just checked"))
}

/// The kernel with tiles of this size, if its registers and its pipes fit.
fn configure(projection: &Projection, (warps, slabs): (usize, usize), tokens: usize, target: Target) -> Option<Tiled> {
    let operand = Operand::of(&projection.matrices);
    // Beside other types, F32 weights would be rounded as those are.
    let exact = operand.terms == 1 && projection.matrices.iter().any(|matrix| matrix.layout() == Layout::F32);
    let most_sums = if target.has_wgmma() && warps <= 8 { 128 } else { 64 };
    // Three warpgroups on narrow tiles have 80 registers, too few for these sums beside two ways of decoding.
    let mixed = projection.matrices.iter().any(|matrix| matrix.layout() != projection.matrices[0].layout());
    let cramped = mixed && warps > 8 && tokens == 64;
    let counters = target.processors * warps * size_of::<u32>();
    if exact || cramped || counters > COUNTER_BYTES || !target.has_mma() || slabs * tokens / 2 > most_sums {
        return None;
    }
    let base = Tiled {
        matrices: std::array::from_fn(|index| projection.matrices.get(index).copied()),
        operand,
        ending: Ending::new(projection.epilogue, projection.matrices[0].rows),
        warps,
        slabs,
        tokens,
        // Two batches are in registers at a time, and three warpgroups have few.
        batch: if warps > 8 && tokens <= 64 || operand.terms > 1 { 2 } else { 4 / slabs },
        weight_stages: 2,
        input_stages: 4 - operand.terms,
        // ptxas serializes the `wgmma`s of a stage that is longer than a stretch.
        input_columns: (4096 / tokens).clamp(BOX_COLUMNS, STRETCH_COLUMNS),
        cubes: if target.has_wgmma() && tokens >= PAIRED_TOKENS { PAIR } else { 1 },
        target,
    };
    with_stages(base, target.shared_bytes - STAGING_BYTES)
}

/// Adds stages to whichever pipe runs less far ahead. Weights come from DRAM, so they need twice the lead.
fn with_stages(mut config: Tiled, budget: usize) -> Option<Tiled> {
    let fits =
        |config: &Tiled| config.shared_bytes() <= budget && config.weight_stages.max(config.input_stages) <= MAX_STAGES;
    fits(&config).then_some(())?;
    loop {
        let weight_lead = (config.weight_stages - 1) * config.operand.slice_columns();
        let mut deeper = [
            Tiled { weight_stages: config.weight_stages + 1, ..config },
            Tiled { input_stages: config.input_stages + 1, ..config },
        ];
        if 2 * (config.input_stages - 2) * config.input_columns < weight_lead {
            deeper.reverse();
        }
        match deeper.into_iter().find(fits) {
            Some(next) => config = next,
            None => return Some(config),
        }
    }
}

impl Choice {
    pub fn tiling(&self) -> Tiling {
        Tiling { rows: self.config.strips() * TILE_ROWS, tokens: self.config.tokens, sharers: self.sharers }
    }

    /// The tiles that are in work at a time.
    fn wave(&self) -> usize {
        self.config.target.processors / self.config.cubes
    }

    fn token_tiles(&self) -> usize {
        self.tokens.div_ceil(self.config.tokens)
    }

    fn tiles(&self) -> usize {
        self.config.row_tiles() * self.token_tiles()
    }

    fn shared_tiles(&self) -> usize {
        self.tiles() % self.wave()
    }

    fn shared_slices(&self) -> usize {
        self.shared_tiles() * self.config.operand.slices()
    }

    /// Each sharer needs a slice, and the kernel multiplies the two counts in 32 bits.
    fn sharer_range(&self) -> std::ops::RangeInclusive<usize> {
        let (least, slices) = (self.shared_tiles().max(1), self.shared_slices().max(1));
        least..=self.wave().min(slices).min(u32::MAX as usize / slices).max(least)
    }

    /// Whole tiles; equal parts of each, which keeps the cubes on the same activations; and all the cubes.
    fn divisions(self) -> Vec<Self> {
        let (least, most) = self.sharer_range().into_inner();
        let parts = most / least;
        let mut counts = vec![least, least * (parts / 2).max(1), least * parts, most];
        counts.dedup();
        counts.into_iter().map(|sharers| Self { sharers, ..self }).collect()
    }

    /// About how long a call takes, in a multiprocessor's clocks. The rates, all per clock, are fitted to an H100.
    fn clocks(&self) -> f32 {
        let Tiled { operand, target, warps, cubes, .. } = self.config;
        let Tiling { rows, tokens, .. } = self.tiling();
        let columns = operand.slice_columns();
        let (weight_bytes, input_bytes) =
            (self.config.weight_pipe().stage_bytes as f32, (2 * operand.terms * tokens * columns / cubes) as f32);
        let multiplying = (self.config.products().len() * rows * tokens * columns) as f32
            / if target.has_wgmma() { 1570.0 } else { 900.0 };
        let loads = if operand.has_codes { 1.0 } else { 1.39 * operand.terms as f32 };
        let decoding = loads * (rows * columns) as f32
            / match (warps, rows) {
                (4, _) => 14.1,
                (_, 128) => 21.8,
                _ => 25.6,
            };
        let slice = multiplying.hypot(decoding).max((weight_bytes + input_bytes) / 33.5);

        // Cubes whose shares are not aligned read different columns at any time, so L2 serves them worse.
        let shared = self.shared_tiles().max(1);
        let drifts = !self.sharers.is_multiple_of(shared);
        let drifting = if drifts && self.token_tiles() > 1 { (weight_bytes + 0.41 * input_bytes) / 13.9 } else { 0.0 };
        let busy = (self.tiles() / self.wave() * operand.slices()) as f32 * slice
            + self.shared_slices().div_ceil(self.sharers) as f32 * slice.max(drifting);
        let streaming =
            (self.config.row_tiles() * operand.slices()) as f32 * weight_bytes / (13.0 * self.wave() as f32);

        let sum_bytes = (rows * tokens * size_of::<f32>()) as f32;
        let parts = self.sharers.div_ceil(shared) + usize::from(drifts);
        let joining = if parts > 1 { 1890.0 + sum_bytes * (parts + 1) as f32 / 31.8 } else { 0.0 };
        // The epilogue waits for its loads, so it takes as long as a lane's share does.
        let finishing = self.config.fragments() as f32 * if self.config.ending.qkv().is_some() { 829.0 } else { 124.0 };
        busy.max(streaming) + joining + self.tiles().div_ceil(self.wave()) as f32 * finishing
    }

    pub fn schedule(&self, projection: &Projection) -> Schedule {
        let Self { config, tokens, sharers } = *self;
        let Tiled { operand, target, .. } = config;
        let mut schedule = Schedule::default();
        let mut scratch = add_staging(&mut schedule, projection, operand, config.tokens, target);

        let segments = if sharers > self.shared_tiles().max(1) { sharers + self.shared_tiles() } else { 0 };
        let tile_bytes = config.cubes * config.fragments() * config.consumer_units() * size_of::<[f32; 4]>();
        scratch.push((Role::Scratch, schedule.reserve(segments * tile_bytes)));
        let cubes = config.cubes * if self.tiles() < self.wave() { sharers } else { self.wave() };
        let launch = Launch::new(config, cubes, tokens).ending_with(projection.epilogue);
        let launch = launch.with(work::SHARED_TILES, self.shared_tiles() as u32).with(work::SHARERS, sharers as u32);
        schedule.launches.push(launch.redirect(&scratch));

        schedule.rounding = Some(match (operand.dtype, operand.terms) {
            (Dtype::F16, _) => Rounding::F16,
            (_, 1) => Rounding::BF16,
            _ => Rounding::TwoBF16,
        });
        schedule.description = format!(
            "{} on {} tiles of {} rows × {} tokens, of which {sharers} {} share {}; {} stages of weights and {} of activations",
            if target.has_wgmma() { "wgmma" } else { "mma.sync" },
            self.tiles(),
            config.cubes * self.tiling().rows,
            config.tokens,
            if config.cubes > 1 { "pairs of cubes" } else { "cubes" },
            self.shared_tiles(),
            config.weight_stages,
            config.input_stages,
        );
        schedule
    }
}

/// Adds the launch that stages the activations, and says where it leaves them.
pub(super) fn add_staging(
    schedule: &mut Schedule,
    projection: &Projection,
    operand: Operand,
    tile_tokens: usize,
    target: Target,
) -> Vec<(Role, Scratch)> {
    let tokens = projection.tokens;
    let padded_tokens = tokens.next_multiple_of(tile_tokens);
    let scratch = vec![
        (
            Role::Staged,
            schedule.reserve(padded_tokens * operand.padded_columns() * operand.terms * operand.dtype.bytes()),
        ),
        (Role::Factors, schedule.reserve(padded_tokens * size_of::<f32>())),
    ];
    let (form, epsilon) = match projection.input {
        InputForm::Float => (Form::Floats, 0.0),
        InputForm::Normed { epsilon } => (Form::Normed, epsilon),
        InputForm::Quantized => (Form::Codes, 0.0),
    };
    // Few tokens are spread over small cubes, for a short wait. Many are each read once.
    let most_units = if tokens <= FEW_TOKENS { PLAIN_UNITS } else { target.max_units };
    let steps = operand.padded_columns() / STEP_COLUMNS;
    let units = steps.div_ceil(steps.div_ceil(most_units)).next_multiple_of(32);
    let stage = Stage { operand, form, units, target };
    let launch = Launch::new(stage, tokens * stage.token_cubes(), tokens).with(Setting::Real, epsilon.to_bits());
    schedule.launches.push(launch.with(stage::TILE_TOKENS, tile_tokens as u32).redirect(&scratch));
    scratch
}
