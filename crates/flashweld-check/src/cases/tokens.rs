use flashweld::{Embed, MatrixShape, NO_POSITION, Plan, Sample, Sampling, Scan, WeightType};

use super::HUGE_BATCH;
use crate::{
    Approx, Case, Failure, Rig,
    approx::FEW_ROUNDINGS,
    data::{HostMatrix, Random},
    reference::Candidates,
};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = Vec::from(WeightType::ALL.map(|weight_type| {
        let columns = match weight_type.block_weights() {
            1 => 101,
            32 => 576,
            _ => 768,
        };
        embed_case(Embed { weights: MatrixShape::new(weight_type, 37, columns), tokens: 9 })
    }));
    cases.push(embed_case(Embed { weights: MatrixShape::new(WeightType::F16, 1000, 3), tokens: HUGE_BATCH }));

    let sampling = |temperature, top_k, top_p, min_p| Sampling { temperature, top_k, top_p, min_p, seed: 7 << 32 | 5 };
    // Tokens, vocabulary, settings and runs. Flat, short rows make a filter that is off by one token show.
    let samplers = [
        (ROW_KINDS, 151_936, Sampling::GREEDY, 2),
        (HUGE_BATCH, 3, Sampling::GREEDY, 1),
        (ROW_KINDS, 1, sampling(1.0, 0, 1.0, 0.0), 2),
        (ROW_KINDS, 50_257, sampling(0.8, 0, 1.0, 0.0), 4),
        (4 * ROW_KINDS, 1001, sampling(5.0, 5, 1.0, 0.0), 16),
        (4 * ROW_KINDS, 37, sampling(2.0, 100, 0.6, 0.0), 16),
        (4 * ROW_KINDS, 300, sampling(1.5, 0, 1.0, 0.4), 16),
        (ROW_KINDS, 32_001, sampling(1.0, 0, 0.5, 0.0), 16),
        (ROW_KINDS, 128_256, sampling(0.7, 40, 0.9, 0.05), 8),
    ];
    cases.extend(samplers.map(|(tokens, vocabulary, sampling, runs)| {
        let Sampling { temperature, top_k, top_p, min_p, .. } = sampling;
        Case::new(
            format!("sample vocabulary={vocabulary} tokens={tokens} t={temperature} k={top_k} p={top_p} min-p={min_p}"),
            move |device| Sample { tokens, vocabulary, sampling }.plan(device),
            move |rig, plan| check_draws(rig, plan, runs),
        )
    }));
    let distribution = Sample { tokens: 512, vocabulary: 8, sampling: sampling(2.0, 0, 1.0, 0.0) };
    cases.push(Case::new("sample: draws follow the softmax", move |device| distribution.plan(device), check_softmax));

    cases.extend([1, 1031].map(|multiple| {
        let words = multiple * Scan::OUTPUTS;
        Case::new(format!("scan words={words}"), move |device| Scan { words }.plan(device), check_scan)
    }));
    cases
}

fn embed_case(descriptor: Embed) -> Case {
    let Embed { weights: MatrixShape { weight_type, rows, columns }, tokens } = descriptor;
    let name = format!("embed {weight_type} {rows}x{columns} tokens={tokens}").to_lowercase();
    Case::new(name, move |device| descriptor.plan(device), check_embed)
}

fn check_embed(rig: &mut Rig, plan: &Plan<Embed>) -> Result<(), Failure> {
    let Embed { weights: shape, tokens } = *plan.descriptor();
    let matrix = HostMatrix::random(shape, &mut rig.random);
    let edges = [shape.rows - 1, shape.rows, 0, u32::MAX as usize];
    let others = std::iter::repeat_with(|| rig.random.within(0..shape.rows));
    let ids: Vec<u32> = edges.into_iter().chain(others).take(tokens).map(|id| id as u32).collect();
    let row = |&id: &u32| {
        if id as usize >= shape.rows {
            return vec![Approx::exact(f64::NAN); shape.columns];
        }
        // A weight near zero may be the difference of a product and a minimum that are as large as any.
        let row = matrix.row(id as usize);
        let largest = row.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
        let allowance = if shape.weight_type.is_quantized() { FEW_ROUNDINGS * largest } else { 0.0 };
        row.into_iter().map(|value| Approx { value, allowance }).collect()
    };
    let expected: Vec<Approx> = ids.iter().flat_map(row).collect();

    let (weights, ids, mut output) = (matrix.upload(rig.device())?, rig.upload(&ids)?, rig.output(expected.len())?);
    plan.run(&rig.stream, &weights, ids.view(), output.view_mut())?;
    rig.expect("output", &output, &expected)
}

const ROW_KINDS: usize = 10;

/// The logit at `token` in a row of one of the [`ROW_KINDS`].
fn logit(kind: usize, token: usize, vocabulary: usize, random: &mut Random) -> f32 {
    let plain = 2.0 * random.bell();
    match kind {
        0 => plain,
        // Many ties, at the top too.
        1 => plain.round().min(4.0),
        2 => random.pick(&[plain, plain, f32::MIN, f32::NEG_INFINITY]),
        3 => f32::NEG_INFINITY,
        4 => plain - 20.0,
        // The two zeros tie.
        5 => random.pick(&[-0.0, 0.0, -1.0 - plain.abs()]),
        // One logit spoils the row, wherever it is.
        6 if token == vocabulary - 1 => f32::NAN,
        7 if token == vocabulary / 3 => -f32::NAN,
        8 if token == vocabulary / 2 => f32::INFINITY,
        _ if token == vocabulary - 1 => 7.0,
        _ => plain,
    }
}

fn row_seed(row: usize) -> u32 {
    !(row as u32)
}

/// Draws `runs` times from the same logits, and returns the ids of each run.
fn draw(rig: &Rig, plan: &Plan<Sample>, logits: &[f32], first: &[u32], runs: u32) -> Result<Vec<Vec<u32>>, Failure> {
    let (logits, mut counters) = (rig.upload(logits)?, rig.upload(first)?);
    let seeds = rig.upload(&Vec::from_iter((0..first.len()).map(row_seed)))?;
    let mut workspace = rig.workspace(plan.workspace_bytes())?;
    let mut draws = Vec::new();
    for _ in 0..runs {
        let mut ids = rig.output(first.len())?;
        plan.run(&rig.stream, logits.view(), seeds.view(), counters.view_mut(), ids.view_mut(), &mut workspace)?;
        draws.push(rig.download("ids", &ids)?);
    }
    let last = first.iter().map(|first| Approx::exact(first.saturating_add(runs)));
    rig.expect("counters", &counters, &Vec::from_iter(last))?;
    Ok(draws)
}

fn check_draws(rig: &mut Rig, plan: &Plan<Sample>, runs: u32) -> Result<(), Failure> {
    let Sample { tokens, vocabulary, sampling } = *plan.descriptor();
    let mut logits = vec![0.0; tokens * vocabulary];
    rig.random.fill_chunks(&mut logits, vocabulary, |random, row, logits| {
        logits.iter_mut().enumerate().for_each(|(token, at)| *at = logit(row % ROW_KINDS, token, vocabulary, random));
    });
    let mut counters: Vec<u32> = (0..tokens).map(|_| rig.random.within(0..1 << 20) as u32).collect();
    counters[1] = NO_POSITION;
    let draws = draw(rig, plan, &logits, &counters, runs)?;
    for (row, logits) in logits.chunks(vocabulary).enumerate() {
        let candidates = Candidates::new(logits, sampling);
        for (counter, ids) in (0..).map(|run| counters[row].saturating_add(run)).zip(&draws) {
            let (id, right) = (ids[row], candidates.draws(row_seed(row), counter));
            if !right.contains(&id) {
                return Err(Failure::Mismatch(format!(
                    "row {row} at counter {counter} drew {id}, not one of {right:?}"
                )));
            }
        }
    }
    Ok(())
}

fn check_softmax(rig: &mut Rig, plan: &Plan<Sample>) -> Result<(), Failure> {
    const PROBABILITIES: [f32; 8] = [0.02, 0.3, 0.08, 0.2, 0.005, 0.15, 0.195, 0.05];
    // With seven degrees of freedom, one fair sampler in a thousand goes past this.
    const CHI_SQUARE_LIMIT: f32 = 24.32;
    let Sample { tokens, sampling, .. } = *plan.descriptor();
    let logits = PROBABILITIES.map(|probability| probability.ln() * sampling.temperature).repeat(tokens);
    let draws = draw(rig, plan, &logits, &vec![0; tokens], 32)?.concat();
    let counts: Vec<usize> = (0..8).map(|token| draws.iter().filter(|&&id| id == token).count()).collect();
    let expected = PROBABILITIES.map(|probability| probability * draws.len() as f32);
    let chi_square: f32 = counts.iter().zip(expected).map(|(&count, mean)| (count as f32 - mean).powi(2) / mean).sum();
    if chi_square > CHI_SQUARE_LIMIT {
        return Err(Failure::Mismatch(format!("the counts are {counts:?}, not near {expected:?}: χ² is {chi_square}")));
    }
    Ok(())
}

fn check_scan(rig: &mut Rig, plan: &Plan<Scan>) -> Result<(), Failure> {
    let mut words = vec![0u32; plan.descriptor().words];
    rig.random.fill(&mut words);
    // Equal poison in an even number of outputs would cancel.
    let mut poison = vec![0u32; Scan::OUTPUTS];
    rig.random.fill(&mut poison);
    let (input, mut output) = (rig.upload(&words)?, rig.upload(&poison)?);
    plan.run(&rig.stream, input.view(), output.view_mut())?;
    let [actual, expected] = [rig.download("output", &output)?, words].map(|words| words.iter().fold(0, |a, b| a ^ b));
    if actual != expected {
        return Err(Failure::Mismatch(format!("the XOR of the output is {actual:#010x}, not {expected:#010x}")));
    }
    Ok(())
}
