//! The launches of attention's backward pass.

use flashweld_core::{
    attention::{Attention, AttentionBackward, Keys, Mask, Queries, Switch, Window},
    operand::Role,
};

use super::{
    super::{Launch, Schedule, clear},
    Packing, Problem,
    one_pass::OnePass,
    used_mask_strides,
};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS,
        flash::{
            Pass, Storage, Variant,
            deltas::{Deltas, SinkGradients},
            sizes::{Size, Tensor},
        },
    },
};

/// The widest keys and values together whose gradients both fit a lane's registers.
const JOINT_DIMS: usize = 256;

pub fn schedule(backward: &AttentionBackward, target: Target) -> Schedule {
    let forward = &backward.forward;
    let (tokens, mut schedule) = (forward.total_queries(), Schedule::default());
    let rows = tokens * forward.heads;
    let terms = schedule.reserve(2 * rows * size_of::<f32>());
    let [queries, keys, values, output, log_sum_exp] =
        Problem::forward(forward).tensors[..5].try_into().expect("there are five");
    let extents = forward.extents();
    let [of_queries, of_keys, of_values, of_output] =
        std::array::from_fn(|index| (extents[index], backward.gradient_strides()[index]));

    let mut problem = Problem::forward(forward);
    problem.tensors[Tensor::Partner as usize] = of_output;
    problem.redirected = vec![(Role::RowTerms, terms), (Role::ColumnTerms, terms)];
    problem.obstacle = super::matrix_obstacle(
        forward,
        &[queries, keys, values, output, of_queries, of_keys, of_values, of_output],
        target,
    );
    let (dtype, matrices) = (forward.dtype, problem.obstacle.is_none());
    let deltas = Deltas { variant: problem.variant, vectors: matrices, target };
    let describe = |launch| problem.describe(launch, &Packing::with_rows(forward, 1, 1));
    schedule.launches.push(describe(Launch::new(deltas, rows.div_ceil(PLAIN_UNITS / deltas.lanes()), tokens)));
    if backward.sinks {
        schedule.launches.push(describe(Launch::new(
            SinkGradients { variant: problem.variant, target },
            forward.heads,
            tokens,
        )));
    }
    if backward.bias {
        // No tile visits the blocks that a window hides.
        schedule.launches.push(clear(Role::BiasGradient, dtype, backward.bias_elements(), target));
    }

    problem.variant = Variant { sinks: false, log_sum_exp: false, ..problem.variant };
    let transposed = transpose(&problem);
    problem.variant.bias_gradient = backward.bias;
    problem.tensors[Tensor::Output as usize] = of_queries;
    problem.aliases = vec![(Role::Output, Role::Gradient(0))];

    let over_keys = |pass| {
        let (own, role) =
            if pass == Pass::Values { (of_values, Role::Gradient(2)) } else { (of_keys, Role::Gradient(1)) };
        let aliases = vec![
            (Tensor::Queries.role(), Role::Keys),
            (Tensor::Keys.role(), Role::Input),
            (Tensor::Values.role(), Role::Gradient(3)),
            (Tensor::Partner.role(), Role::Values),
            (Tensor::Output.role(), role),
            (Role::QueryOffsets, Role::KeyOffsets),
            (Role::KeyOffsets, Role::QueryOffsets),
        ];
        Problem {
            tensors: [keys, queries, of_output, own, log_sum_exp, values, of_values],
            aliases,
            ..transposed.clone()
        }
    };
    let add_passes = |schedule: &mut Schedule| {
        let joint = matrices
            && target.has_mma()
            && forward.qk_dim.next_multiple_of(16) + forward.v_dim.next_multiple_of(16) <= JOINT_DIMS;
        let mut descriptions = vec![format!("Queries: {}", problem.add(schedule, Pass::Queries, target))];
        for &pass in if joint { &[Pass::KeysAndValues][..] } else { &[Pass::Keys, Pass::Values] } {
            descriptions.push(format!("{pass:?}: {}", over_keys(pass).add(schedule, pass, target)));
        }
        descriptions.join(". ")
    };

    // The way that other lengths would take is compiled too.
    let mut other = Schedule::default();
    schedule.description = match OnePass::of(backward, &problem, over_keys(Pass::All), target) {
        None => add_passes(&mut schedule),
        Some(one_pass) if backward.one_pass == Switch::On => one_pass.add(&mut schedule),
        Some(one_pass) if one_pass.pays() => {
            add_passes(&mut other);
            one_pass.add(&mut schedule)
        }
        Some(one_pass) => {
            one_pass.add(&mut other);
            add_passes(&mut schedule)
        }
    };
    schedule.spares.extend(other.launches.into_iter().map(|launch| launch.program).chain(other.spares));
    schedule
}

/// The same scores, with keys for rows and queries for columns. The caller gives it its tensors.
fn transpose(problem: &Problem) -> Problem {
    let forward = problem.attention;
    let keys = forward.extents()[1].tokens;
    let attention = Attention {
        queries: if problem.variant.storage == Storage::Packed { Queries::Packed(keys) } else { Queries::Each(keys) },
        keys: match forward.queries {
            Queries::Each(queries) => Keys::Each(queries),
            Queries::Packed(queries) => Keys::Packed(queries),
        },
        heads: forward.kv_heads,
        window: Window { before: forward.window.after, after: forward.window.before },
        mask: forward.mask.map(|mask| Mask { covers: [mask.covers[1], mask.covers[0]], ..mask }),
        ..forward
    };
    let Variant { packed_queries, storage, .. } = Variant::of(&attention);
    let [batch, head, query, key] = used_mask_strides(&forward);
    Problem {
        attention,
        variant: Variant {
            packed_queries,
            storage,
            padded_queries: problem.variant.storage == Storage::Padded,
            ..problem.variant
        },
        mask_strides: [batch, head, key, query],
        sizes: vec![
            (Size::Fold, forward.group()),
            (Size::TermHeads, forward.heads),
            (Size::TermTokens, forward.total_queries()),
        ],
        ..problem.clone()
    }
}
