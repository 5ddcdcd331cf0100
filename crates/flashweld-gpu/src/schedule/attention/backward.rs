//! The launches of attention's backward pass.

use flashweld_core::{
    attention::{Attention, AttentionBackward, Keys, Mask, Queries, Window},
    operand::Role,
};

use super::{
    super::{Launch, Schedule},
    Problem, Tiling, used_mask_strides,
};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS,
        flash::{
            Pass, Storage, Variant,
            deltas::{ClearBiasGradient, Deltas, SinkGradients},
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
    let describe = |launch| problem.describe(launch, &Tiling::packing(forward, 1, 1));
    schedule.launches.push(describe(Launch::new(deltas, rows.div_ceil(PLAIN_UNITS / deltas.lanes()), tokens)));
    if backward.sinks {
        schedule.launches.push(describe(Launch::new(
            SinkGradients { variant: problem.variant, target },
            forward.heads,
            tokens,
        )));
    }
    if backward.bias {
        let elements = backward.bias_elements();
        let cubes = elements.div_ceil(ClearBiasGradient::UNIT_ELEMENTS * PLAIN_UNITS);
        schedule.launches.push(Launch::new(ClearBiasGradient { dtype, target }, cubes, elements));
    }

    problem.variant = Variant { sinks: false, log_sum_exp: false, ..problem.variant };
    let mut transposed = transpose(&problem);
    problem.variant.bias_gradient = backward.bias;
    problem.tensors[Tensor::Output as usize] = of_queries;
    problem.aliases = vec![(Role::Output, Role::Gradient(0))];
    let mut descriptions = vec![format!("Queries: {}", problem.add(&mut schedule, Pass::Queries, target))];

    let joint = matrices && forward.qk_dim.next_multiple_of(16) + forward.v_dim.next_multiple_of(16) <= JOINT_DIMS;
    for &pass in if joint { &[Pass::KeysAndValues][..] } else { &[Pass::Keys, Pass::Values] } {
        let (own, role) =
            if pass == Pass::Values { (of_values, Role::Gradient(2)) } else { (of_keys, Role::Gradient(1)) };
        transposed.tensors = [keys, queries, of_output, own, log_sum_exp, values, of_values];
        transposed.aliases = vec![
            (Tensor::Queries.role(), Role::Keys),
            (Tensor::Keys.role(), Role::Input),
            (Tensor::Values.role(), Role::Gradient(3)),
            (Tensor::Partner.role(), Role::Values),
            (Tensor::Output.role(), role),
            (Role::QueryOffsets, Role::KeyOffsets),
            (Role::KeyOffsets, Role::QueryOffsets),
        ];
        descriptions.push(format!("{pass:?}: {}", transposed.add(&mut schedule, pass, target)));
    }
    schedule.description = descriptions.join(". ");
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
