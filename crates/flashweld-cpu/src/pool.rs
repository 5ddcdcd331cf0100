//! Persistent threads that share the items of one step after another.
//!
//! The caller gives each thread a contiguous share of the items, and works on the first. A thread that runs out
//! steals the back half of another share. A step ends when its items are done, not when every thread has arrived, so
//! a thread that the system is not running holds nobody up unless it is in the middle of a step.

use std::{
    hint, io, mem,
    ops::Range,
    process, ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*, fence},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{
    lookahead::{Forecast, Lookahead},
    simd::{Retention, prefetch_range},
};

/// Fewer bytes of work than this cost more to hand to another thread than to do.
const MIN_SHARE_BYTES: usize = 32 << 10;
/// The most of a step's shared input that a thread asks for at once.
const MAX_INPUT_BYTES: usize = 4 << 10;
/// How long a waiting thread spins, and until when it then yields before it sleeps.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_millis(1);
/// How long the caller sleeps at a time while it waits for a thread that is not running.
const NAP: Duration = Duration::from_micros(50);

/// The threads of a device, the caller being the first.
pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The items that workers had finished when the last step ended.
    finished: usize,
    /// What threads fetch while they wait.
    pub forecast: Forecast,
    /// How the weights of the current calls are fetched.
    pub retention: Retention,
    lookahead: Lookahead,
}

struct Shared {
    seats: Box<[Seat]>,
    /// The items that workers have ever finished, with wrapping.
    finished: Apart<AtomicUsize>,
    closed: AtomicBool,
}

/// Fills the pair of cache lines that processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// All that a thread needs to start on a step, in one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// The items that nobody has started, as [`encode`] packs them.
    share: AtomicU64,
    /// Points to a [`Step`], which lives while any of its items is unfinished.
    step: AtomicPtr<()>,
    /// The address and length of the job and of its input. The caller has just written both, and to discover them
    /// pointer by pointer would take a trip to its cache for each.
    fresh: [[AtomicUsize; 2]; 2],
    asleep: AtomicBool,
}

struct Step<'a> {
    job: &'a (dyn Fn(&mut Items<'_>) + Sync),
    threads: usize,
    /// The fewest items that are worth taking at once.
    grain: usize,
    forecast: Forecast,
}

/// The items that fall to one thread, mostly in ascending runs.
pub(crate) struct Items<'a> {
    /// Items that are already this thread's.
    held: Range<usize>,
    seats: &'a [Seat],
    own: usize,
    grain: usize,
    taken: usize,
}

fn encode(items: Range<usize>) -> u64 {
    (items.start as u64) << 32 | items.end as u64
}

fn decode(share: u64) -> Range<usize> {
    (share >> 32) as usize..share as u32 as usize
}

/// The items that thread `own` of `threads` starts with.
fn share_of(own: usize, threads: usize, items: usize) -> Range<usize> {
    let bound = |seat: usize| (items as u64 * seat.min(threads) as u64 / threads as u64) as usize;
    bound(own)..bound(own + 1)
}

impl Seat {
    fn has_items(&self) -> bool {
        !decode(self.share.load(Relaxed)).is_empty()
    }

    /// Cuts a share that is not empty into the part that is taken, which it returns, and the part that stays.
    fn take(&self, cut: impl Fn(Range<usize>) -> [Range<usize>; 2]) -> Option<Range<usize>> {
        let parts = |share| Some(decode(share)).filter(|items| !items.is_empty()).map(&cut);
        let before = self.share.fetch_update(Acquire, Relaxed, |share| parts(share).map(|[_, rest]| encode(rest)));
        parts(before.ok()?).map(|[taken, _]| taken)
    }
}

/// Half of `items` from the front, and the rest. Neither is less than a grain, unless the rest is empty.
fn cut_front(items: Range<usize>, grain: usize) -> [Range<usize>; 2] {
    let middle = if items.len() < 2 * grain { items.end } else { items.start + grain.max(items.len() / 2) };
    [items.start..middle, middle..items.end]
}

/// Half of `items` from the back, and the rest. Neither is less than a grain, unless the rest is empty.
fn cut_back(items: Range<usize>, grain: usize) -> [Range<usize>; 2] {
    let middle = if items.len() < 2 * grain { items.start } else { items.start.midpoint(items.end) };
    [middle..items.end, items.start..middle]
}

impl Iterator for Items<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        if self.held.is_empty() {
            self.held = self.take_more()?;
        }
        self.held.next()
    }
}

impl Items<'_> {
    /// This thread's number in the step, which is below both the pool's threads and the step's items.
    pub fn thread(&self) -> usize {
        self.own
    }

    /// As many consecutive items as this thread takes at once.
    pub fn next_run(&mut self) -> Option<Range<usize>> {
        Some(mem::take(&mut self.held)).filter(|run| !run.is_empty()).or_else(|| self.take_more())
    }

    fn take_more(&mut self) -> Option<Range<usize>> {
        let (before, from_own) = self.seats.split_at(self.own);
        let (own, after) = from_own.split_first()?;
        let run = own.take(|items| cut_front(items, self.grain)).or_else(|| {
            let stolen = after.iter().chain(before).find_map(|seat| seat.take(|items| cut_back(items, self.grain)))?;
            let [taken, rest] = cut_front(stolen, self.grain);
            own.share.store(encode(rest), Release);
            Some(taken)
        })?;
        self.taken += run.len();
        Some(run)
    }
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let seats = (0..threads).map(|_| Seat::default()).collect();
        let mut pool = Self {
            shared: Arc::new(Shared { seats, finished: Apart::default(), closed: AtomicBool::new(false) }),
            workers: Vec::with_capacity(threads - 1),
            finished: 0,
            forecast: Forecast::default(),
            retention: Retention::Keep,
            lookahead: Lookahead::default(),
        };
        for own in 1..threads {
            let (shared, builder) = (pool.shared.clone(), thread::Builder::new().name(format!("flashweld-{own}")));
            pool.workers.push(builder.spawn(move || shared.serve(own))?);
        }
        Ok(pool)
    }

    /// Has `job` called on some threads, which get each of `0..items` once between them, and waits for them all.
    /// `item_bytes` is about how much memory an item touches. A job takes items until there are none.
    pub fn split(&mut self, items: usize, item_bytes: usize, job: impl Fn(&mut Items<'_>) + Sync) {
        self.split_reading(&[], items, item_bytes, job);
    }

    /// [`Pool::split`], for a job whose every thread starts by reading `input`.
    pub fn split_reading(
        &mut self,
        input: &[u8],
        items: usize,
        item_bytes: usize,
        job: impl Fn(&mut Items<'_>) + Sync,
    ) {
        let (threads, grain) = self.shared.threads_and_grain(items, item_bytes);
        if threads == 1 {
            return job(&mut Items { held: 0..items, seats: &[], own: 0, grain, taken: items });
        }
        let fresh = [
            [ptr::from_ref(&job).addr(), size_of_val(&job)],
            [input.as_ptr().addr(), input.len().min(MAX_INPUT_BYTES)],
        ];
        self.fork(&Step { job: &job, threads, grain, forecast: self.forecast }, items, fresh);
    }

    fn fork(&mut self, step: &Step<'_>, items: usize, fresh: [[usize; 2]; 2]) {
        assert!(u32::try_from(items).is_ok(), "a step has {items} items");
        let Shared { seats, finished, .. } = &*self.shared;
        let [first, rest] = cut_front(share_of(0, step.threads, items), step.grain);
        seats[0].share.store(encode(rest), Release);
        for (own, seat) in seats.iter().enumerate().take(step.threads).skip(1) {
            seat.fresh.as_flattened().iter().zip(fresh.as_flattened()).for_each(|(to, &from)| to.store(from, Relaxed));
            seat.step.store(ptr::from_ref(step).cast_mut().cast(), Relaxed);
            seat.share.store(encode(share_of(own, step.threads, items)), Release);
        }
        // With the fence in `serve`: either a worker sees its share, or this sees that it sleeps.
        fence(SeqCst);
        for (seat, worker) in seats[1..step.threads].iter().zip(&self.workers) {
            if seat.asleep.load(Relaxed) {
                worker.thread().unpark();
            }
        }
        let taken = self.shared.work(step, 0, first, &mut self.lookahead);
        self.finished = self.finished.wrapping_add(items - taken);
        self.lookahead.start();
        wait_until(|| finished.0.load(Acquire) == self.finished, &mut self.lookahead, || thread::sleep(NAP));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        // A worker cannot end with an error: a panic in one aborts.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn threads_and_grain(&self, items: usize, item_bytes: usize) -> (usize, usize) {
        let grain = MIN_SHARE_BYTES.div_ceil(item_bytes.max(1));
        ((items / grain).clamp(1, self.seats.len()), grain)
    }

    fn serve(&self, own: usize) {
        let (seat, mut lookahead) = (&self.seats[own], Lookahead::default());
        let sleep = || {
            seat.asleep.store(true, Relaxed);
            fence(SeqCst);
            if !seat.has_items() {
                thread::park();
            }
            seat.asleep.store(false, Relaxed);
        };
        while !self.closed.load(Acquire) {
            wait_until(|| seat.has_items() || self.closed.load(Acquire), &mut lookahead, sleep);
            prefetch_range(seat.step.load(Relaxed).addr(), size_of::<Step<'_>>());
            seat.fresh.iter().for_each(|[address, bytes]| prefetch_range(address.load(Relaxed), bytes.load(Relaxed)));
            if let Some(first) = seat.take(|items| cut_front(items, 1)) {
                // SAFETY: `first` is unfinished, so `fork` has not returned, and it stored the step before the share.
                let step = unsafe { &*seat.step.load(Relaxed).cast::<Step<'_>>() };
                self.finished.0.fetch_add(self.work(step, own, first, &mut lookahead), Release);
            }
        }
    }

    /// Runs the job of a step, starting with the items `first`, and returns how many it took.
    fn work(&self, step: &Step<'_>, own: usize, first: Range<usize>, lookahead: &mut Lookahead) -> usize {
        let abort_on_panic = Abort;
        let (seats, taken) = (&self.seats[..step.threads], first.len());
        let mut items = Items { held: first, seats, own, grain: step.grain, taken };
        (step.job)(&mut items);
        let Forecast { items: next_items, item_bytes, .. } = step.forecast;
        lookahead
            .follow(&step.forecast, || share_of(own, self.threads_and_grain(next_items, item_bytes).0, next_items));
        mem::forget(abort_on_panic);
        items.taken
    }
}

/// Unwinding out of a step would leave other threads waiting for ever, or using a job that is gone.
struct Abort;

impl Drop for Abort {
    fn drop(&mut self) {
        process::abort();
    }
}

/// Waits within a step for what another of its threads is already doing.
pub(crate) fn wait_for(ready: impl Fn() -> bool) {
    wait_until(ready, &mut Lookahead::default(), || thread::sleep(NAP));
}

/// Fetches ahead, spins, yields and then calls `sleep`, until `ready`. After a sleep it starts over.
fn wait_until(ready: impl Fn() -> bool, lookahead: &mut Lookahead, sleep: impl Fn()) {
    const SPINS_PER_CLOCK_READ: usize = 64;
    while !ready() && lookahead.advance() {}
    let mut since = None;
    loop {
        for _ in 0..SPINS_PER_CLOCK_READ {
            if ready() {
                return;
            }
            hint::spin_loop();
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        if waited > YIELD {
            sleep();
            since = None;
        } else if waited > SPIN {
            thread::yield_now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_each_item_runs_once(pool: &mut Pool, items: usize) {
        let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
        pool.split(items, MIN_SHARE_BYTES, |items| items.for_each(|item| _ = runs[item].fetch_add(1, Relaxed)));
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{runs:?}");
    }

    #[test]
    fn each_item_runs_once_with_any_number_of_threads() {
        for threads in [1, 2, 3, 33] {
            let mut pool = Pool::new(threads).unwrap();
            (0..5000).for_each(|step| assert_each_item_runs_once(&mut pool, step * 7 % 101));
        }
    }

    #[test]
    fn sleeping_threads_wake_for_a_step() {
        let mut pool = Pool::new(3).unwrap();
        while !pool.shared.seats[1..].iter().all(|seat| seat.asleep.load(Relaxed)) {
            thread::sleep(YIELD);
        }
        // No thread gets past its first item until all three have one.
        let all_awake = std::sync::Barrier::new(3);
        let done = AtomicUsize::new(0);
        pool.split(3, MIN_SHARE_BYTES, |items| {
            all_awake.wait();
            done.fetch_add(items.count(), Relaxed);
        });
        assert_eq!(done.into_inner(), 3);
    }

    #[test]
    fn the_share_of_a_stalled_thread_is_stolen() {
        const ITEMS: usize = 100;
        let (mut pool, done) = (Pool::new(2).unwrap(), AtomicUsize::new(0));
        pool.split(ITEMS, MIN_SHARE_BYTES, |items| {
            for item in items {
                while item == 0 && done.load(Relaxed) < ITEMS * 2 / 3 {
                    thread::yield_now();
                }
                done.fetch_add(1, Relaxed);
            }
        });
        assert_eq!(done.into_inner(), ITEMS);
    }

    #[test]
    fn a_small_step_stays_on_the_calling_thread() {
        let caller = thread::current().id();
        Pool::new(4).unwrap().split(100, 1, |items| assert_eq!((thread::current().id(), items.count()), (caller, 100)));
    }
}
