//! Chooses the level, the tile and the order of work of an attention call.

pub mod backward;
mod one_pass;
pub mod quantized;
mod tiles;

use std::sync::Arc;

use flashweld_core::{
    attention::{Attention, Corner, Dtype, Extent, Keys, MAX_LENGTH, Queries, Strides, Switch, Window, dropout},
    operand::Role,
};

use self::tiles::{shape, with_third_consumer};
use super::{Launch, Schedule, Scratch, TensorMap};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS,
        flash::{
            Flash, Level, Pass, Variant,
            merge::{MergeParts, MergeRecords},
            sizes::{Size, Tensor},
        },
        operands::Setting,
        ptx::warpgroup::BOX_COLUMNS,
    },
};

/// The keys and values that the tiles in progress may share in L2.
const SECTION_BYTES: usize = 16 << 20;
/// A split of fewer blocks costs more to start and merge than it gains.
const MIN_SPLIT_BLOCKS: usize = 4;
/// A third consumer gains from this many keys for each dimension of the values.
const THIRD_KEYS_PER_DIM: usize = 16;
const MAX_SPLITS: usize = 64;
/// The elements in 16 bytes, at which the matrix levels load and store.
const VECTOR_ELEMENTS: usize = 8;
/// The widest head on cooperative matrices.
const COOPERATIVE_DIMS: usize = 256;

/// How a call's queries fall into tiles.
struct Packing {
    pack: usize,
    tile_queries: usize,
    tiles: usize,
    lanes: usize,
}

impl Packing {
    /// Packs as many heads into a tile as makes the fewest tiles, and as few as that needs.
    fn of(attention: &Attention, config: &Flash) -> Self {
        // A key's product with the queries' mean is one head's.
        let one_head = config.variant.integer.is_some_and(|integer| integer.query_means);
        Self::with_rows(attention, config.tile_rows(), if one_head { 1 } else { config.tile_rows() })
    }

    fn with_rows(attention: &Attention, rows: usize, most_heads: usize) -> Self {
        let with_pack = |pack: usize| {
            let (tile_queries, head_blocks) = (rows / pack, attention.heads / pack);
            let (tiles, lanes) = match attention.queries {
                Queries::Each(queries) => (queries.div_ceil(tile_queries), attention.batch * head_blocks),
                Queries::Packed(queries) => (queries / tile_queries + attention.batch, head_blocks),
            };
            Self { pack, tile_queries, tiles, lanes }
        };
        let packs = (1..=most_heads.min(attention.group())).filter(|&pack| attention.group().is_multiple_of(pack));
        packs.map(with_pack).min_by_key(Self::count).expect("one head always divides a group")
    }

    fn count(&self) -> usize {
        self.tiles * self.lanes
    }
}

/// A call as one pass's kernel sees it.
#[derive(Clone)]
struct Problem {
    /// Its sizes and options. What the next fields say overrides it.
    attention: Attention,
    variant: Variant,
    /// In the order of [`Tensor`].
    tensors: [(Extent, Strides); 7],
    mask_strides: [usize; 4],
    /// The sizes that only some passes have.
    sizes: Vec<(Size, usize)>,
    aliases: Vec<(Role, Role)>,
    redirected: Vec<(Role, Scratch)>,
    obstacle: Option<&'static str>,
    /// The fewest lanes that are worked on together.
    least_section: usize,
}

pub(super) fn schedule(attention: &Attention, target: Target) -> Schedule {
    let (mut problem, mut schedule) = (Problem::forward(attention), Schedule::default());
    problem.obstacle = matrix_obstacle(attention, &problem.tensors[..Tensor::LogSumExp as usize], target);
    schedule.description = problem.add(&mut schedule, Pass::Forward, target);
    schedule
}

impl Problem {
    fn forward(attention: &Attention) -> Self {
        let (extents, strides) = (attention.extents(), attention.tensor_strides());
        Self {
            attention: *attention,
            variant: Variant::of(attention),
            tensors: [0, 1, 2, 3, 4, 3, 2].map(|index| (extents[index], strides[index])),
            mask_strides: used_mask_strides(attention),
            sizes: Vec::new(),
            aliases: Vec::new(),
            redirected: Vec::new(),
            obstacle: None,
            least_section: 1,
        }
    }

    /// Adds the launches of a pass, and says what they are.
    fn add(&self, schedule: &mut Schedule, pass: Pass, target: Target) -> String {
        let Self { ref attention, variant, obstacle, .. } = *self;
        let pipelined = attention.pipelining != Switch::Off;
        let [plain, subtiled] = [false, true]
            .map(|subtiled| shape(variant, pass, attention.algorithm, obstacle.is_none(), subtiled, pipelined, target));
        let items = |config: &Flash| Packing::of(attention, config).count() * config.slices();
        let most_splits = |config: &Flash| match config.level {
            _ if pass != Pass::Forward => 1,
            Level::Naive => 1,
            _ => (seen_keys(attention, config.tile_rows()) / (MIN_SPLIT_BLOCKS * config.block)).clamp(1, MAX_SPLITS),
        };
        let subtiles_can_pay = match subtiled.level {
            // Large tiles do not pay for the shorter blocks that they may leave room for.
            Level::Mma => subtiled.block >= plain.block,
            // Small cubes hide each other's barriers, unless their registers are too many for that.
            Level::Cooperative => subtiled.block >= plain.block && (pass != Pass::Forward || subtiled.slices() > 1),
            _ => true,
        };
        // They pay if they are mostly full and still occupy most of the device, or if only they hold a group of heads.
        let (large, small) = (items(&subtiled), items(&plain));
        let subtiles_pay =
            2 * large < small || 3 * large <= 2 * small && 2 * large * most_splits(&subtiled) > target.processors;
        let tallest = with_third_consumer(subtiled);
        // Its tiles must be long, mostly full, and too many for the last wave to matter.
        let third_pays = |config: &Flash| {
            seen_keys(attention, config.tile_rows()) >= THIRD_KEYS_PER_DIM * config.slice
                && (2 * target.processors..=large * 4 / 5).contains(&items(config))
        };
        let config = match attention.subtiling {
            Switch::On => tallest.unwrap_or(subtiled),
            Switch::Auto if subtiles_can_pay && subtiles_pay => tallest.filter(third_pays).unwrap_or(subtiled),
            Switch::Auto | Switch::Off => plain,
        };

        let tiling = Packing::of(attention, &config);
        let naive = config.level == Level::Naive;
        let unsplit = tiling.count() * config.slices();
        let splits = (target.processors / unsplit).clamp(1, most_splits(&config));
        let total = unsplit * splits;

        let rows = attention.total_queries() * attention.heads;
        let floats = if naive {
            rows * attention.most_keys()
        } else if splits > 1 {
            rows * splits * variant.record()
        } else {
            1
        };
        let scratch = [(Role::Scratch, schedule.reserve(floats * size_of::<f32>()))];
        let persistent = matches!(config.level, Level::Hopper { .. });
        let cubes = if persistent { total.min(target.processors) } else { total };
        let describe = |launch: Launch| {
            self.describe(launch, &tiling)
                .with(Size::Splits.setting(), splits as u32)
                .with(Size::Items.setting(), total as u32)
                .redirect(&scratch)
        };
        let mut main = describe(Launch::new(config, cubes, attention.total_queries()));
        if persistent {
            main.tensor_maps = self.tensor_maps(&config, &tiling);
        }
        schedule.launches.push(main);
        let merge = MergeRecords { variant, target };
        if splits > 1 {
            schedule.launches.push(describe(Launch::new(
                merge,
                (rows * variant.v_dim).div_ceil(PLAIN_UNITS),
                attention.total_queries(),
            )));
        } else if !naive && pass == Pass::Forward {
            schedule.spares.push(Arc::new(merge));
        }
        if attention.subtiling == Switch::Auto && subtiles_can_pay {
            for other in [plain, subtiled].into_iter().chain(tallest).filter(|&other| other != config) {
                schedule.spares.push(Arc::new(other));
            }
        }

        let level = match (config.level, obstacle) {
            (Level::Naive, _) => "naive".into(),
            (Level::Portable { passes: 2, .. }, _) => "tiled, in two passes".into(),
            (Level::Portable { .. }, obstacle) => {
                format!("portable flash (no matrix instructions: {})", obstacle.unwrap_or_default())
            }
            (Level::Cooperative, _) => "flash on cooperative matrices".into(),
            (Level::Mma, _) if target.has_wgmma() => {
                "mma.sync flash (wgmma needs pages of a multiple of 8 tokens)".into()
            }
            (Level::Mma, _) => format!("mma.sync flash, {}pipelined", if config.pipelined { "" } else { "not " }),
            (Level::Hopper { stages, .. }, _) => {
                format!("wgmma flash, {}pipelined, {stages} stages", if config.pipelined { "" } else { "not " })
            }
        };
        format!(
            "{level}: tiles of {} queries × {} heads, blocks of {} keys, {} slices of the output, {splits} splits of the keys",
            tiling.tile_queries,
            tiling.pack,
            config.block,
            config.slices()
        )
    }

    /// Gives a launch the sizes, and tells it where its operands are.
    fn describe(&self, mut launch: Launch, tiling: &Packing) -> Launch {
        let (attention, mask_strides) = (&self.attention, self.mask_strides);
        launch.aliases.clone_from(&self.aliases);
        let reach = |limit: Option<usize>| limit.unwrap_or(usize::MAX).min(2 * MAX_LENGTH);
        // Only a window makes tiles unequal. Otherwise the tiles of one KV head go together, and share all their reads.
        let lanes_per_head = attention.group() / tiling.pack;
        let head_bytes = attention.most_keys() * (attention.qk_dim + attention.v_dim) * attention.dtype.bytes();
        let heads_together = if attention.window == Window::FULL { 1 } else { (SECTION_BYTES / head_bytes).max(1) };
        let (covers, chance) = (attention.mask.map_or([1, 1], |mask| mask.covers), attention.dropout.unwrap_or(0.0));
        let mask_aligned =
            mask_strides[3] == 1 && mask_strides[..3].iter().all(|stride| stride.is_multiple_of(VECTOR_ELEMENTS));
        let sizes = [
            (Size::Batch, attention.batch),
            (Size::Queries, attention.extents()[0].tokens),
            (Size::Keys, attention.most_keys()),
            (Size::Pages, if let Keys::Paged { pages, .. } = attention.keys { pages } else { 0 }),
            (Size::Heads, attention.heads),
            (Size::Group, attention.group()),
            (Size::Pack, tiling.pack),
            (Size::TileQueries, tiling.tile_queries),
            (Size::Tiles, tiling.tiles),
            (Size::Lanes, tiling.lanes),
            (Size::Section, (heads_together * lanes_per_head).max(self.least_section).min(tiling.lanes)),
            (Size::Before, reach(attention.window.before)),
            (Size::After, reach(attention.window.after)),
            (Size::BottomRight, (attention.corner == Corner::BottomRight).into()),
            (Size::SoftCap, attention.soft_cap.unwrap_or(0.0).to_bits() as usize),
            (Size::DropThreshold, dropout::threshold(chance) as usize),
            (Size::KeptFactor, (1.0 - chance).recip().to_bits() as usize),
            (Size::MaskQueries, covers[0]),
            (Size::MaskKeys, covers[1]),
            (Size::MaskAligned, mask_aligned.into()),
        ];
        let tensor_strides = self.tensors.iter().enumerate().flat_map(|(index, &(extent, strides))| {
            let used = used_strides(extent, strides);
            (0..3).map(move |axis| (Size::stride(index, axis), used[axis]))
        });
        (sizes.into_iter().chain(self.sizes.iter().copied()).map(|(size, value)| (size.setting(), value)))
            .chain((0..4).map(|axis| (Size::mask_stride(axis), mask_strides[axis])))
            .chain(tensor_strides)
            .fold(
                launch.redirect(&self.redirected).with(Setting::Real, attention.score_scale().to_bits()),
                |launch, (setting, value)| launch.with(setting, value as u32),
            )
    }

    /// The loaded tensors by dimension, head, token and batch.
    fn tensor_maps(&self, config: &Flash, tiling: &Packing) -> Vec<TensorMap> {
        let map = |tensor: Tensor, heads, tokens| {
            let (extent, strides) = self.tensors[tensor as usize];
            let [batch, token, head] = used_strides(extent, strides);
            TensorMap {
                role: tensor.role(),
                sizes: [extent.dim, extent.heads, extent.tokens, extent.batch].map(|size| size as u64),
                stride_bytes: [head, token, batch].map(|stride| (stride * self.attention.dtype.bytes()) as u64),
                box_sizes: [BOX_COLUMNS, heads, tokens, 1].map(|size| size as u32),
            }
        };
        let mut maps = vec![
            map(Tensor::Queries, tiling.pack, tiling.tile_queries),
            map(Tensor::Keys, 1, config.piece()),
            map(Tensor::Values, 1, config.piece()),
        ];
        maps.extend(config.pass.has_partner().then(|| map(Tensor::Partner, tiling.pack, tiling.tile_queries)));
        maps
    }
}

pub(super) fn merge(dtype: Dtype, rows: usize, dim: usize, target: Target) -> Schedule {
    Schedule::single(Launch::new(MergeParts { dtype, dim, target }, (rows * dim).div_ceil(PLAIN_UNITS), rows))
}

/// The most keys that a tile of `queries` can see.
fn seen_keys(attention: &Attention, queries: usize) -> usize {
    let Window { before, after } = attention.window;
    let reach =
        before.zip(after).map_or(usize::MAX, |(before, after)| before.saturating_add(after).saturating_add(queries));
    attention.most_keys().min(reach)
}

/// The strides of an extent's batch, token and head axes. An axis of one element has none.
fn used_strides(extent: Extent, strides: Strides) -> [usize; 3] {
    extent.axes(strides).map(|(size, stride)| if size > 1 { stride } else { 0 })
}

/// Why matrix instructions cannot take a call, if they cannot.
fn matrix_obstacle(attention: &Attention, tensors: &[(Extent, Strides)], target: Target) -> Option<&'static str> {
    // The token stride counts even for one token, so that the level does not depend on the length.
    let mut sizes = tensors
        .iter()
        .flat_map(|&(extent, strides)| used_strides(extent, strides).into_iter().chain([extent.dim, strides.token]));
    if !target.has_mma() && target.cooperative.is_none() {
        Some("this GPU has none")
    } else if attention.dtype == Dtype::F32 {
        Some("they would round f32 inputs")
    } else if target.cooperative.is_some_and(|matrices| attention.dtype == Dtype::BF16 && !matrices.bf16) {
        Some("this GPU has none for bf16")
    } else if target.cooperative.is_some() && attention.qk_dim.max(attention.v_dim) > COOPERATIVE_DIMS {
        Some("a tile's rows would not fit the registers")
    } else if !sizes.all(|size| size.is_multiple_of(VECTOR_ELEMENTS)) {
        Some("they need head dimensions and strides that are multiples of 8")
    } else {
        None
    }
}

fn used_mask_strides(attention: &Attention) -> [usize; 4] {
    attention.mask.map_or([0; 4], |mask| {
        let sizes = [attention.batch, attention.heads, mask.covers[0], mask.covers[1]];
        std::array::from_fn(|axis| if sizes[axis] > 1 { mask.strides[axis] } else { 0 })
    })
}
