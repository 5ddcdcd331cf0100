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

/// A thread that would touch fewer bytes than this costs more to start than it saves.
const MIN_SHARE_BYTES: usize = 16 << 10;
/// How long a waiting thread spins, and until when it then yields before it sleeps.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_millis(1);
/// How long the caller sleeps at a time while it waits for a thread that is not running.
const NAP: Duration = Duration::from_micros(50);

type Job<'a> = &'a (dyn Fn(&mut Items<'_>) + Sync);

/// The threads of a device, the caller being the first.
pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    seats: Box<[Seat]>,
    step: Step,
    closed: AtomicBool,
}

/// One thread's state. Like [`Step`] it fills the pair of cache lines that processors fetch together.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// The items that nobody has started, as [`encode`] packs them.
    share: AtomicU64,
    asleep: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Step {
    /// Points to a [`Job`], which lives while `unfinished` is not zero.
    job: AtomicPtr<()>,
    threads: AtomicUsize,
    unfinished: AtomicUsize,
}

/// The items that fall to one thread, mostly in ascending runs.
pub(crate) struct Items<'a> {
    /// Items that are already this thread's.
    held: Range<usize>,
    seats: &'a [Seat],
    own: usize,
    taken: usize,
}

fn encode(items: Range<usize>) -> u64 {
    (items.start as u64) << 32 | items.end as u64
}

fn decode(share: u64) -> Range<usize> {
    (share >> 32) as usize..share as u32 as usize
}

impl Seat {
    fn has_items(&self) -> bool {
        !decode(self.share.load(Relaxed)).is_empty()
    }

    /// Shrinks a share that is not empty to what `keep` returns, and gives what it was.
    fn shrink(&self, keep: impl Fn(Range<usize>) -> Range<usize>) -> Option<Range<usize>> {
        let update = |share| Some(decode(share)).filter(|items| !items.is_empty()).map(&keep).map(encode);
        self.share.fetch_update(Acquire, Relaxed, update).ok().map(decode)
    }

    fn take_first(&self) -> Option<usize> {
        self.shrink(|items| items.start + 1..items.end).map(|items| items.start)
    }

    fn take_back_half(&self) -> Option<Range<usize>> {
        self.shrink(|items| items.start..items.start.midpoint(items.end))
            .map(|items| items.start.midpoint(items.end)..items.end)
    }
}

impl Iterator for Items<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let item = self.held.next().or_else(|| self.seats.get(self.own)?.take_first().or_else(|| self.steal()))?;
        self.taken += 1;
        Some(item)
    }
}

impl Items<'_> {
    fn steal(&self) -> Option<usize> {
        let (before, after) = self.seats.split_at(self.own);
        let stolen = after[1..].iter().chain(before).find_map(Seat::take_back_half)?;
        after[0].share.store(encode(stolen.start + 1..stolen.end), Release);
        Some(stolen.start)
    }
}

impl Pool {
    pub fn new(threads: usize) -> io::Result<Self> {
        let seats = (0..threads).map(|_| Seat::default()).collect();
        let shared = Arc::new(Shared { seats, step: Step::default(), closed: AtomicBool::new(false) });
        let mut pool = Self { shared, workers: Vec::with_capacity(threads - 1) };
        for own in 1..threads {
            let shared = pool.shared.clone();
            pool.workers
                .push(thread::Builder::new().name(format!("flashweld-{own}")).spawn(move || shared.serve(own))?);
        }
        Ok(pool)
    }

    /// Has `job` called on some threads, which get each of `0..items` once between them, and waits for them all.
    /// `item_bytes` is about how much memory an item touches. A job takes items until there are none.
    pub fn split(&mut self, items: usize, item_bytes: usize, job: impl Fn(&mut Items<'_>) + Sync) {
        let worthwhile = items.saturating_mul(item_bytes) / MIN_SHARE_BYTES;
        match self.shared.seats.len().min(items).min(worthwhile) {
            0 | 1 => job(&mut Items { held: 0..items, seats: &[], own: 0, taken: 0 }),
            threads => self.fork(items, threads, &job),
        }
    }

    fn fork(&mut self, items: usize, threads: usize, job: Job<'_>) {
        assert!(u32::try_from(items).is_ok(), "a step has {items} items");
        let Shared { seats, step, .. } = &*self.shared;
        let bound = |seat: usize| (items as u64 * seat as u64 / threads as u64) as usize;
        step.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        step.threads.store(threads, Relaxed);
        step.unfinished.store(items, Relaxed);
        seats[0].share.store(encode(1..bound(1)), Release);
        for (own, seat) in seats.iter().enumerate().take(threads).skip(1) {
            seat.share.store(encode(bound(own)..bound(own + 1)), Release);
        }
        // With the fence in `serve`: either a worker sees its share, or this sees that it sleeps.
        fence(SeqCst);
        for (seat, worker) in seats[1..threads].iter().zip(&self.workers) {
            if seat.asleep.load(Relaxed) {
                worker.thread().unpark();
            }
        }
        self.shared.work(0, 0);
        wait_until(|| step.unfinished.load(Acquire) == 0, || thread::sleep(NAP));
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
    fn serve(&self, own: usize) {
        let seat = &self.seats[own];
        let sleep = || {
            seat.asleep.store(true, Relaxed);
            fence(SeqCst);
            if !seat.has_items() {
                thread::park();
            }
            seat.asleep.store(false, Relaxed);
        };
        while !self.closed.load(Acquire) {
            wait_until(|| seat.has_items() || self.closed.load(Acquire), sleep);
            if let Some(first) = seat.take_first() {
                self.work(own, first);
            }
        }
    }

    /// Runs the job of the current step, of which this thread has taken the item `first`.
    fn work(&self, own: usize, first: usize) {
        let abort_on_panic = Abort;
        // SAFETY: `first` is unfinished, so `fork` has not returned, and it stored the job before it gave out items.
        let job = unsafe { *self.step.job.load(Relaxed).cast::<Job<'_>>() };
        let seats = &self.seats[..self.step.threads.load(Relaxed)];
        let mut items = Items { held: first..first + 1, seats, own, taken: 0 };
        job(&mut items);
        self.step.unfinished.fetch_sub(items.taken, Release);
        mem::forget(abort_on_panic);
    }
}

/// Unwinding out of a step would leave other threads waiting for ever, or using a job that is gone.
struct Abort;

impl Drop for Abort {
    fn drop(&mut self) {
        process::abort();
    }
}

/// Spins, then yields, then calls `sleep`, until `ready`. After a sleep it starts over.
fn wait_until(ready: impl Fn() -> bool, sleep: impl Fn()) {
    const SPINS_PER_CLOCK_READ: usize = 64;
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
                while item == 0 && done.load(Relaxed) < ITEMS - 1 {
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
