//! A decode step allocates nothing. This is a binary of its own, so that no other test allocates meanwhile.

mod common;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering},
};

use common::{QWEN2, Tiny, cpu};
use flashweld::{PAGE_TOKENS, Sampling, WeightType};
use flashweld_llm::{Model, Options, Session};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: both methods hand their arguments to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The steps, after the first, during which any thread allocated.
fn allocating_steps(model: &Model, options: &Options) -> Vec<usize> {
    const STEPS: usize = 3 * PAGE_TOKENS;
    let mut counts = Vec::with_capacity(STEPS);
    let (mut session, mut draws) = (Session::new(model, options).unwrap(), Vec::new());
    for _ in 0..options.sequences {
        let sequence = session.open(0).unwrap();
        session.resume(sequence, 7).unwrap();
    }
    for _ in 0..STEPS {
        session.step(&mut draws).unwrap();
        counts.push(ALLOCATIONS.load(Ordering::Relaxed));
    }
    (1..STEPS).filter(|&step| counts[step] != counts[step - 1]).collect()
}

#[test]
fn only_steps_that_enter_a_new_page_allocate() {
    let model = Tiny::new(QWEN2, |_| WeightType::Q4_0).load(&cpu());
    let filtered = Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, min_p: 0.05, seed: 1 };
    for (sampling, sequences, kv) in [(Sampling::GREEDY, 1, "f16"), (filtered, 3, "f16"), (Sampling::GREEDY, 2, "tq4")]
    {
        // A pool's thread allocates when the system first runs it, which may be during any step. What a step itself
        // allocates, it allocates in both sessions.
        let options = Options { sampling, sequences, kv: kv.parse().unwrap(), ..Options::default() };
        let [mut steps, again] = [(); 2].map(|()| allocating_steps(&model, &options));
        steps.retain(|step| again.contains(step));
        assert_eq!(steps, [PAGE_TOKENS, 2 * PAGE_TOKENS]);
    }
}
