//! The launches that quantize a tensor, and those of attention over integer queries and keys.

use flashweld_core::{
    Result,
    attention::{
        Dtype, Extent, Keys, Queries, Strides,
        quantized::{CENTRED_STEP, Granularity, IntegerAttention, Precision, QuantizedShape},
    },
    operand::{MAX_ELEMENTS, QuantizedPart, Role},
    require,
};

use super::{
    super::{Launch, Schedule},
    Problem, matrix_obstacle, used_strides,
};
use crate::{
    Target,
    kernels::{
        PLAIN_UNITS, Program,
        flash::{self, Integer, KeyMeans, Pass, sizes::Tensor, terms::MEANS},
        quantized::{
            Floats, Form, Size,
            convert::{Convert, JoinRanges, Writes},
            means::Means,
            terms::Terms,
        },
    },
};

fn centred_tokens(shape: QuantizedShape) -> usize {
    shape.strategy.centring.unwrap_or(usize::MAX).min(shape.extent.tokens.next_multiple_of(CENTRED_STEP))
}

fn launch(program: impl Program, cubes: usize, shape: QuantizedShape, more: &[(Size, usize)]) -> Launch {
    let Extent { tokens, heads, .. } = shape.extent;
    let scaled = if let Granularity::Block(each) = shape.strategy.granularity { each.min(tokens) } else { 1 };
    let sizes = [
        (Size::Rows, shape.rows()),
        (Size::Tokens, tokens),
        (Size::Heads, heads),
        (Size::ScaledTokens, scaled),
        (Size::CentredTokens, centred_tokens(shape)),
    ];
    sizes
        .iter()
        .chain(more)
        .fold(Launch::new(program, cubes, 1), |launch, &(size, value)| launch.with(size.setting(), value as u32))
}

pub fn convert(shape: QuantizedShape, dtype: Dtype, strides: Strides, inverse: bool, target: Target) -> Schedule {
    let QuantizedShape { extent, strategy } = shape;
    let (form, used) = (Form::new(0, extent.dim, strategy, target), used_strides(extent, strides));
    let floats = Floats {
        dtype,
        aligned: !inverse && used.iter().chain([&strides.token]).all(|stride| stride.is_multiple_of(4)),
    };
    let strides = [(Size::BatchStride, used[0]), (Size::TokenStride, used[1]), (Size::HeadStride, used[2])];
    let over_rows =
        |writes| launch(Convert { form, floats, writes }, shape.rows().div_ceil(form.cube_rows()), shape, &strides);
    if inverse {
        return Schedule::single(over_rows(Writes::Floats));
    }
    let mut schedule = Schedule::default();
    if strategy.centring.is_some() {
        let steps = extent.batch * extent.tokens.div_ceil(CENTRED_STEP) * extent.heads;
        let sums = [(Role::Scratch, schedule.reserve(steps * extent.dim * size_of::<f32>()))];
        let launches = [(Some(floats), steps), (None, shape.means() / extent.dim)];
        schedule.launches.extend(
            launches.map(|(floats, cubes)| launch(Means { form, floats }, cubes, shape, &strides).redirect(&sums)),
        );
    }
    if strategy.granularity != Granularity::Row {
        let ranges = [(Role::Scratch, schedule.reserve(shape.rows() * size_of::<[f32; 2]>()))];
        let few = shape.rows() / shape.scales() <= 4 * PLAIN_UNITS;
        let joining = Form {
            target: Target { max_units: if few { PLAIN_UNITS / 2 } else { target.max_units }, ..target },
            ..form
        };
        let launches = [over_rows(Writes::Ranges), launch(JoinRanges(joining), shape.scales(), shape, &[])];
        schedule.launches.extend(launches.map(|launch| launch.redirect(&ranges)));
    }
    schedule.launches.push(over_rows(Writes::Codes));
    schedule.description = Vec::from_iter(schedule.launches.iter().map(|launch| launch.program.name())).join(", ");
    schedule
}

pub fn attend(integer: &IntegerAttention, target: Target) -> Result<Schedule> {
    let (given, shapes) = (&integer.attention, integer.shapes());
    let [query_blocks, key_blocks] = shapes.map(|shape| shape.centred_blocks());
    let zero_points = shapes.iter().any(|shape| !shape.strategy.symmetric);
    let mut problem = Problem::forward(given);
    problem.obstacle =
        matrix_obstacle(given, &problem.tensors[Tensor::Values as usize..=Tensor::Output as usize], target)
            .or(target.cooperative.map(|_| "only CUDA's take integers"));
    // Matrix instructions load two codes as they would one 16-bit element.
    let dim = given.qk_dim / if problem.obstacle.is_none() { 2 } else { 1 };
    let key_means = match key_blocks {
        0 => KeyMeans::None,
        1 if given.soft_cap.is_none() => KeyMeans::Level,
        _ => KeyMeans::Scores,
    };
    let block_scales = match shapes[1].strategy.granularity {
        Granularity::Tensor => true,
        Granularity::Row => false,
        Granularity::Block(each) => each.is_multiple_of(CENTRED_STEP) && matches!(given.keys, Keys::Each(_)),
    };
    problem.variant.qk_dim = dim;
    problem.variant.integer = Some(Integer { block_scales, zero_points, query_means: query_blocks > 0, key_means });

    let mut schedule = Schedule::default();
    let packed = [matches!(given.queries, Queries::Packed(_)), matches!(given.keys, Keys::Packed(_))];
    let lines = [(MEANS + key_blocks) * given.heads, MEANS * given.kv_heads + query_blocks * given.heads];
    for (index, role) in [Role::RowTerms, Role::ColumnTerms].into_iter().enumerate() {
        let (shape, other) = (shapes[index], shapes[1 - index]);
        let floats = lines[index].saturating_mul(shape.rows() / shape.extent.heads);
        require!(
            "quantized attention",
            floats <= MAX_ELEMENTS,
            "the means make {floats} terms, of at most {MAX_ELEMENTS}: centre larger blocks"
        );
        let mut scratch = vec![(role, schedule.reserve(floats * size_of::<f32>()))];
        let (tensor, extent) = ([Tensor::Queries, Tensor::Keys][index], Extent { dim, ..shape.extent });
        problem.tensors[index] = (extent, extent.token_major());
        problem.redirected.push(scratch[0]);
        if shape.strategy.precision == Precision::Int4 {
            let widened = schedule.reserve(shape.rows() * given.qk_dim);
            scratch.push((Role::Staged, widened));
            problem.redirected.push((tensor.role(), widened));
        } else {
            problem.aliases.push((tensor.role(), Role::Quantized(index as u8, QuantizedPart::Codes)));
        }
        let form = Form::new(index as u8, given.qk_dim, shape.strategy, target);
        let offsets = (packed[index] && !packed[1 - index]).then_some([Role::QueryOffsets, Role::KeyOffsets][index]);
        let program = Terms { form, zero_points, other_means: other.centred_blocks() > 0, offsets };
        let sizes = [
            (Size::OtherBatch, other.extent.batch),
            (Size::OtherHeads, other.extent.heads),
            (Size::OtherBlocks, other.centred_blocks()),
        ];
        schedule
            .launches
            .push(launch(program, shape.rows().div_ceil(form.cube_rows()), shape, &sizes).redirect(&scratch));
    }
    problem.sizes = vec![
        (flash::sizes::Size::TermHeads, given.kv_heads),
        (flash::sizes::Size::TermTokens, shapes[1].rows() / given.kv_heads),
        (flash::sizes::Size::CentredQueries, centred_tokens(shapes[0])),
        (flash::sizes::Size::CentredKeys, centred_tokens(shapes[1])),
        (flash::sizes::Size::QueryBlocks, query_blocks),
    ];
    schedule.description = format!("integer {}", problem.add(&mut schedule, Pass::Forward, target));
    Ok(schedule)
}
