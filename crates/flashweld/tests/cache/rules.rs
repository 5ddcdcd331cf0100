//! A cache's size, its graphs, and what it refuses.

use flashweld::{
    AttendViews, Buffer, CacheConfig, CacheMemory, CacheStep, Heads, KvCache, KvFormat, PAGE_TOKENS, Workspace,
};

use crate::rig::{HEADS, Inputs, Rig, assert_refused};

fn config(format: &str, layers: usize, context: usize) -> CacheConfig {
    CacheConfig { format: format.parse().unwrap(), ..CacheConfig::new(HEADS, layers, context) }
}

fn wavy(rows: usize, phase: usize) -> Inputs {
    HEADS.widths().map(|width| (0..rows * width).map(|at| ((at + 7 * phase + width) as f32).powi(2).sin()).collect())
}

#[test]
fn four_bits_take_at_most_27_percent_of_f16_with_every_overhead() {
    const TOKENS: usize = 32_768;
    let heads = Heads { query: 32, kv: 8, dim: 128 };
    let mut rig = Rig::new(CacheConfig { heads, ..config("tq4", 1, TOKENS) });
    let sequence = rig.cache.open().unwrap();
    (0..TOKENS / 2048).for_each(|_| rig.lengthen(sequence, 2048).unwrap());
    let f16_bytes = TOKENS * heads.kv * heads.dim * 2 * size_of::<u16>();
    assert!(rig.cache.memory().scratch > f16_bytes, "a prompt's expanded pages are not counted");

    rig.cache.release_scratch(&rig.stream).unwrap();
    rig.cache.revisit(&rig.stream, CacheStep::new(1, 1, TOKENS), &[sequence]).unwrap();
    let CacheMemory { pages, scratch } = rig.cache.memory();
    assert_eq!((rig.cache.used_pages(), pages), (vec![512], heads.kv * (512 * 8704 + 2 * 32_768)));
    assert!(100 * (pages + scratch) <= 27 * f16_bytes, "{pages} + {scratch} of {f16_bytes} bytes");
}

#[test]
fn a_windowed_layer_takes_the_same_memory_at_any_length() {
    for format in ["f16", "tq4"] {
        let windowed =
            |context| CacheConfig { windows: vec![Some(256)], chunk_tokens: 100, ..config(format, 1, context) };
        let mut rig = Rig::new(windowed(1 << 16));
        assert_eq!(rig.cache.memory().pages, Rig::new(windowed(1 << 12)).cache.memory().pages);
        let sequence = rig.cache.open().unwrap();
        (0..600).for_each(|_| rig.lengthen(sequence, 100).unwrap());
        assert!(rig.cache.used_pages()[0] <= 6);
        assert_refused(rig.cache.truncate(sequence, 59_000), "has freed keys");
        rig.cache.truncate(sequence, 60_000 - PAGE_TOKENS).unwrap();
    }
}

#[test]
fn one_graph_serves_steps_across_pages_and_a_fork() {
    for format in ["f16", "tq4"] {
        let step = CacheStep::new(1, 1, 200);
        let [mut plain, mut rig] =
            [(); 2].map(|()| Rig::new(CacheConfig { sequences: 2, pages: 8, ..config(format, 1, 200) }));
        let (alone, sequence) = (plain.cache.open().unwrap(), rig.cache.open().unwrap());
        let (mut inputs, mut output) = (wavy(1, 0).map(|floats| rig.upload(&floats)), rig.upload(&wavy(1, 0)[0]));
        let Rig { stream, cache } = &mut rig;
        let plan = cache.plan(step).unwrap();
        let mut workspace = Workspace::new(stream.device(), plan.workspace_bytes()).unwrap();
        cache.prepare(stream, step).unwrap();
        let graph = stream.capture(|| {
            let [queries, keys, values] = inputs.each_ref().map(Buffer::view);
            cache.append(stream, &plan, 0, [keys, values])?;
            let views = AttendViews { queries, sinks: None, output: output.view_mut() };
            cache.attend(stream, &plan, 0, views, &mut workspace)
        });
        let (graph, generation) = (graph.unwrap(), cache.generation());

        for position in 0..200 {
            if position == 100 {
                cache.fork(sequence).unwrap();
            }
            if position == 0 {
                cache.begin(stream, step, &[(sequence, 1)]).unwrap();
            } else {
                stream.write(cache.positions_mut(step).unwrap(), &[position as u32]).unwrap();
                cache.advance(stream, step).unwrap();
            }
            for (buffer, floats) in inputs.iter_mut().zip(wavy(1, position)) {
                stream.write(buffer.view_mut(), &floats).unwrap();
            }
            stream.replay(&graph).unwrap();
            plain.cache.begin(&plain.stream, step, &[(alone, 1)]).unwrap();
            assert_eq!(stream.to_vec(output.view()).unwrap(), plain.run(step, &[wavy(1, position)], &[]).unwrap()[0]);
        }
        assert_eq!(cache.generation(), generation);
        assert_refused(cache.advance(stream, step), "201 tokens do not fit");
        cache.truncate(sequence, 150).unwrap();
        assert_refused(cache.advance(stream, step), "not truncated");
    }
}

#[test]
fn meaningless_caches_are_refused() {
    let good = config("tq4", 2, 100);
    let device = Rig::new(good.clone()).stream.device().clone();
    for (config, cause) in [
        (CacheConfig::new(HEADS, usize::MAX, 100), "layers"),
        (CacheConfig::new(HEADS, 1, usize::MAX), "tokens of context"),
        (CacheConfig { heads: Heads { dim: 24, ..HEADS }, ..good.clone() }, "multiple of 16 for tq4"),
        (CacheConfig { windows: vec![Some(0)], ..good.clone() }, "at least one key"),
        (CacheConfig { sequences: 0, ..good.clone() }, "sequences"),
        (CacheConfig { pages: 1 << 21, format: KvFormat::F16, ..good.clone() }, "under 8 GiB"),
        (CacheConfig { sequences: 1 << 15, heads: Heads { dim: 512, ..HEADS }, ..good.clone() }, "under 8 GiB"),
        (CacheConfig { pages: usize::MAX, format: KvFormat::F16, ..good }, "pages"),
    ] {
        assert_refused(KvCache::new(&device, config), cause);
    }
}

#[test]
fn meaningless_steps_are_refused() {
    let mut rig = Rig::new(CacheConfig { sequences: 2, ..config("tq4", 2, 100) });
    let (a, b, step) = (rig.cache.open().unwrap(), rig.cache.open().unwrap(), CacheStep::new(2, 4, 6));
    assert_refused(rig.run(step, &[wavy(8, 0)], &[]), "no step of the plan's shape has begun");
    let Rig { stream, cache } = &mut rig;
    cache.begin(stream, step, &[(a, 4)]).unwrap();
    assert_refused(cache.begin(stream, step, &[]), "1 to 2 sequences");
    assert_refused(cache.begin(stream, step, &[(b, 5)]), "1 to 4 tokens");
    assert_refused(cache.begin(stream, step, &[(b, 1), (b, 1)]), "given twice");
    assert_refused(cache.begin(stream, step, &[(b, 1), (a, 3)]), "the step is for 6");
    assert_refused(cache.plan(CacheStep::new(2, 17, 100)), "takes one sequence");
    assert_refused(cache.plan(CacheStep { soft_cap: Some(f32::MAX), ..step }), "the soft cap");
    assert_refused(cache.plan(CacheStep { scale: Some(1e30), ..step }), "the scale");
    assert_refused(cache.revisit(stream, CacheStep::new(1, 1, 6), &[b]), "is empty");
    assert_refused(stream.capture(|| cache.begin(stream, step, &[(b, 1)])), "outside a graph");
    assert_eq!((cache.len(a), cache.len(b)), (Ok(4), Ok(0)));
    cache.free(b).unwrap();
    assert_refused(cache.fork(b), "not in this cache");
    assert_refused(rig.run(step, &[wavy(7, 0)], &[]), "`keys` has 224 elements");
    assert_refused(rig.run(step, &[(); 3].map(|()| wavy(8, 0)), &[]), "no layer 2");

    let (chunk, [queries, keys, mut output]) =
        (CacheStep::new(1, 20, 100), [0, 1, 0].map(|at| rig.upload(&wavy(20, 0)[at])));
    let Rig { stream, cache } = &mut rig;
    let (plan, mut workspace) = (cache.plan(chunk).unwrap(), Workspace::new(stream.device(), 0).unwrap());
    cache.begin(stream, chunk, &[(a, 20)]).unwrap();
    (0..2).for_each(|layer| cache.append(stream, &plan, layer, [keys.view(); 2]).unwrap());
    let views = AttendViews { queries: queries.view(), sinks: None, output: output.view_mut() };
    assert_refused(cache.attend(stream, &plan, 0, views, &mut workspace), "right after it is written");
    assert_refused(cache.append(stream, &plan, 0, [keys.view(); 2]), "only once");
    assert_refused(cache.reserve(stream, 1 << 23), "under 8 GiB");
    cache.reserve(stream, 9).unwrap();
    assert_refused(cache.append(stream, &plan, 0, [keys.view(); 2]), "plan again");
}
