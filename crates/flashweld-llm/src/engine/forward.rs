//! The forward pass.

use flashweld::{
    AttendViews, Buffer, Input, KvCache, KvOutput, Matmul, Plan, QkvViews, Stream, View, ViewMut, Weights, Workspace,
};

use super::{
    Model,
    pass::Job,
    plans::Plans,
    scratch::{Inputs, Scratch},
};
use crate::Result;

/// The model, from token ids to the next token ids, or as much of that as the pass's job needs.
pub(super) fn forward(
    stream: &Stream,
    model: &Model,
    plans: &Plans,
    inputs: &mut Inputs,
    scratch: &mut Scratch,
    cache: &mut KvCache,
) -> Result<()> {
    let (config, pass) = (&model.config, plans.pass);
    let Scratch { logits, queries, attended, gated, raw_kv: [keys, values], branch, workspace, .. } = scratch;
    let hidden = if pass.job == Job::Finish { &mut scratch.last_hidden } else { &mut scratch.hidden };
    let rows = |width: usize| 0..pass.rows * width;
    let (hidden_rows, query_rows) = (|| rows(config.hidden), || rows(config.heads.widths()[0]));

    // A block's last projection adds to the residual stream, through a norm if the model has one there.
    let mut close = |plan: &Plan<Matmul>,
                     (weights, post_norm): (&Weights, &Option<Buffer<f32>>),
                     input: View<'_, f32>,
                     hidden: ViewMut<'_, f32>,
                     workspace: &mut Workspace| {
        let Some((norm, post_norm)) = plans.post_norm.as_ref().zip(post_norm.as_ref()) else {
            return plan.run(stream, weights, input.into(), hidden, workspace);
        };
        plan.run(stream, weights, input.into(), branch.slice_mut(hidden_rows())?, workspace)?;
        norm.run(stream, branch.slice(hidden_rows())?, post_norm.view(), hidden)
    };

    if let Some(embed) = &plans.embed {
        embed.run(stream, &model.embedding, inputs.ids.slice(rows(1))?, hidden.slice_mut(hidden_rows())?)?;
    }

    for (index, (number, layer)) in model.layers.iter().enumerate().skip(plans.first_layer).enumerate() {
        // Norm, Q, K and V, bias, any head norms, RoPE, and the cache write.
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: layer.attention_norm.view() };
        let (bias, output) = (layer.qkv_bias.as_ref().map(Buffer::view), queries.slice_mut(query_rows())?);
        cache.write(stream, &plans.attention, number, |kv, positions| {
            let (frequencies, positions) = (Some(&layer.frequencies), Some(positions));
            let views = QkvViews { bias: None, frequencies, positions, queries: output, kv };
            let Some(head_norms) = &plans.head_norms else {
                return plans.qkv[index].run(stream, &layer.qkv, input, QkvViews { bias, ..views }, workspace);
            };
            // Until attention, `attended` is free to hold Q.
            let kv_rows = || rows(config.heads.widths()[1]);
            let kv = KvOutput::Floats { keys: keys.slice_mut(kv_rows())?, values: values.slice_mut(kv_rows())? };
            let raw =
                QkvViews { bias, frequencies: None, positions: None, queries: attended.slice_mut(query_rows())?, kv };
            plans.qkv[index].run(stream, &layer.qkv, input, raw, workspace)?;
            let raw = [attended.slice(query_rows())?, keys.slice(kv_rows())?, values.slice(kv_rows())?];
            head_norms.run(stream, raw, layer.head_norms.as_ref().map(Buffer::view), views)
        })?;
        if pass.job == Job::Fill && number + 1 == config.layers {
            break;
        }

        // Attention over each token's own sequence, up to its position.
        let (queries, output) = (queries.slice(query_rows())?, attended.slice_mut(query_rows())?);
        cache.attend(stream, &plans.attention, number, AttendViews { queries, sinks: None, output }, workspace)?;

        // The output projection, added to the residual stream.
        let (input, output) = (attended.slice(query_rows())?, hidden.slice_mut(hidden_rows())?);
        let weights = (&layer.attention_output, &layer.attention_post_norm);
        close(&plans.attention_output[index], weights, input, output, workspace)?;

        // Norm, gate and up, and SwiGLU or GeGLU.
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: layer.feed_forward_norm.view() };
        let output = gated.slice_mut(rows(config.feed_forward))?;
        plans.gate_up[index].run(stream, [&layer.gate, &layer.up], input, output, workspace)?;

        // The down projection, added to the residual stream.
        let (input, output) = (gated.slice(rows(config.feed_forward))?, hidden.slice_mut(hidden_rows())?);
        close(&plans.down[index], (&layer.down, &layer.feed_forward_post_norm), input, output, workspace)?;
    }

    if let Some(head) = &plans.head {
        let input = Input::Normed { input: hidden.slice(hidden_rows())?, norm: model.output_norm.view() };
        head.run(stream, model.output(), input, logits.slice_mut(rows(config.vocabulary))?, workspace)?;
    }
    // The draw leaves the next step's ids and positions on the device.
    if let Some(sample) = &plans.sample {
        let (logits, seeds) = (logits.slice(rows(config.vocabulary))?, inputs.seeds.slice(rows(1))?);
        let (positions, ids) = (cache.positions_mut(pass.step())?, inputs.ids.slice_mut(rows(1))?);
        sample.run(stream, logits, seeds, positions, ids, workspace)?;
    }
    Ok(())
}
