//! How ops are timed and reported.

use std::{
    io::{self, Write},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anstream::eprintln;
use anyhow::ensure;
use flashweld::{Buffer, Device, Graph, Scan, Stream};
use flashweld_check::data::Random;
use rayon::prelude::*;
use serde_json::{Value, json};

use super::{
    limits::{Cost, Factors},
    plot::{Chart, Figure, Row},
    waking::{REST, wake},
};

/// Operands rotate through this much memory, so that no cache holds them.
const ROTATED_BYTES: usize = 500_000_000;
/// Twice the largest matrix of a 405B model in f32.
const MAX_OPERAND_BYTES: usize = 1 << 34;
/// The most calls in a graph, and so the most copies of an operand.
const MAX_CALLS: usize = 8192;
const MOST_SAMPLES: usize = 15;
/// The pace of [`time_briefly`], which bench/attention.py follows.
const BRIEF_WARM_UP: Duration = Duration::from_millis(10);
const BRIEF_GRAPH_TIME: Duration = Duration::from_millis(4);
const BRIEF_SAMPLING: (Duration, usize) = (Duration::from_millis(40), 5);
/// A call that takes this long is timed by its warm-up alone.
const SLOW_CALL: Duration = Duration::from_millis(250);

/// How much time a measurement may spend.
#[derive(Clone, Copy)]
pub struct Pace {
    /// A graph runs at least this long, which hides its launch.
    graph: Duration,
    /// Replays stop after this long, or at [`MOST_SAMPLES`], but not before this many.
    sampling: (Duration, usize),
}

impl Pace {
    pub const THOROUGH: Self = Self { graph: Duration::from_millis(10), sampling: (Duration::from_millis(400), 5) };
    /// For cells whose data takes long to make.
    pub const BRISK: Self = Self { graph: Duration::from_millis(5), sampling: (Duration::from_millis(80), 5) };
    /// For comparing many kernels.
    pub const QUICK: Self = Self { graph: Duration::from_millis(2), sampling: (Duration::from_millis(15), 5) };
    /// For thousands of cells, of which those that matter are timed again.
    pub const GLANCE: Self = Self { graph: Duration::from_millis(1), sampling: (Duration::ZERO, 3) };
}

/// One thing that is timed in several ways.
pub struct Work {
    /// What it is, for people.
    pub label: String,
    /// What it is, as a JSON object.
    pub fields: Value,
    /// The bytes of weights or of cache that it must read.
    pub bytes: usize,
    /// Its multiplications and additions.
    pub operations: usize,
    pub factors: Factors,
}

impl Work {
    /// One way's time, to be plotted.
    pub fn row(&self, way: &str, seconds: f64) -> Row {
        let (label, cost) = (format!("{}, {way}", self.label), Cost::new(self.bytes, self.operations));
        Row { label, seconds, cost, factors: self.factors, figure: Figure::Microseconds }
    }
}

/// Prints timings beside the device's read limit, and adds them to a chart.
pub struct Meter<'a> {
    chart: &'a Chart,
    limit_bytes_per_second: f64,
    json: bool,
}

impl<'a> Meter<'a> {
    /// Measures the read limit, and starts the table.
    pub fn new(chart: &'a Chart, json: bool) -> anyhow::Result<Self> {
        let limit_bytes_per_second = chart.read_limit()?;
        if !json {
            let [work, way, time, rate, flops, share] = ["work", "way", "µs", "GB/s", "TFLOP/s", "of limit"];
            writeln!(io::stdout(), "{work:<46} {way:<8} {time:>10} {rate:>8} {flops:>8} {share:>8}  gain of fused")?;
        }
        Ok(Self { chart, limit_bytes_per_second, json })
    }

    /// Prints one way's time. A baseline also gives the time of the fused way, for the gain over it.
    pub fn report(&self, work: &Work, way: &str, seconds: f64, fused_seconds: Option<f64>) -> io::Result<()> {
        let gain = fused_seconds.map(|fused| seconds / fused);
        self.print(work, way, seconds, gain, &gain.map_or(String::new(), |gain| format!("  {gain:.2}×")))
    }

    /// Prints a time that is no baseline, with a note for people.
    pub fn report_noting(&self, work: &Work, way: &str, seconds: f64, note: &str) -> io::Result<()> {
        self.print(work, way, seconds, None, &format!("  ({note})"))
    }

    fn print(&self, work: &Work, way: &str, seconds: f64, gain: Option<f64>, ending: &str) -> io::Result<()> {
        self.chart.add(work.row(way, seconds));
        let (us, rate) = (seconds * 1e6, work.bytes as f64 / seconds);
        let (gb_per_s, share) = (rate / 1e9, rate / self.limit_bytes_per_second);
        let tflop_per_s = work.operations as f64 / seconds / 1e12;
        if self.json {
            let mut line = json!({
                "device": self.chart.device.to_string(), "way": way, "us": us, "gb_per_s": gb_per_s,
                "tflop_per_s": tflop_per_s, "share_of_limit": share, "gain_of_fused": gain,
                "limit_gb_per_s": self.limit_bytes_per_second / 1e9,
            });
            work.fields.as_object().into_iter().flatten().for_each(|(key, value)| line[key] = value.clone());
            return writeln!(io::stdout(), "{line}");
        }
        let (label, percent) = (&work.label, share * 100.0);
        writeln!(
            io::stdout(),
            "{label:<46} {way:<8} {us:>10.2} {gb_per_s:>8.1} {tflop_per_s:>8.3} {percent:>7.1}%{ending}"
        )
    }
}

/// Refuses an operand that is too large to generate on the host.
pub fn require_size(bytes: usize) -> anyhow::Result<()> {
    ensure!(
        bytes <= MAX_OPERAND_BYTES,
        "the benchmark needs {bytes} bytes of data, and the limit is {MAX_OPERAND_BYTES}"
    );
    Ok(())
}

/// Uploads as many copies of an operand of `bytes` as it takes to defeat the caches.
pub fn rotated<T, E>(bytes: usize, upload: impl FnMut(usize) -> Result<T, E>) -> Result<Vec<T>, E> {
    let copies = ROTATED_BYTES.div_ceil(bytes);
    if copies > MAX_CALLS {
        eprintln!("note: {MAX_CALLS} copies of {bytes} bytes may fit in a cache");
    }
    (0..copies.min(MAX_CALLS)).map(upload).collect()
}

/// Plans for each descriptor, compiling on all cores.
pub fn plan_all<D: Sync, P: Send>(
    descriptors: &[D],
    plan: impl Fn(&D) -> flashweld::Result<P> + Sync + Send,
) -> flashweld::Result<Vec<P>> {
    descriptors.par_iter().map(plan).collect()
}

/// The median seconds of one `call`, by wall clock over replays of a graph that makes it on each copy in turn.
pub fn time<T>(
    stream: &Stream,
    pace: Pace,
    copies: &[T],
    mut call: impl FnMut(&T) -> flashweld::Result<()>,
) -> flashweld::Result<f64> {
    let replay = |graph: &Graph| replay(stream, graph);
    let mut rotation = copies.iter().cycle();
    let mut capture = |calls: usize| stream.capture(|| rotation.by_ref().take(calls).try_for_each(&mut call));
    // The first replay of a graph also loads it.
    let loaded = |graph: Graph| replay(&graph).map(|_| graph);
    let warmed = |graph: Graph| loaded(graph).and_then(|graph| Ok((replay(&graph)?, graph)));

    if warmed(capture(1)?)?.0 >= pace.graph {
        // One call hides its own launch, so a slow baseline is spared whole passes over the copies.
        return median(pace.sampling, || replay(&capture(1)?));
    }
    let (pass, graph) = warmed(capture(copies.len())?)?;
    let passes = (pace.graph.div_duration_f64(pass).ceil() as usize).clamp(1, MAX_CALLS / copies.len());
    let graph = if passes == 1 { graph } else { loaded(capture(passes * copies.len())?)? };
    Ok(median(pace.sampling, || replay(&graph))? / (passes * copies.len()) as f64)
}

/// The median seconds of one `call` on the same operands, in about 50 ms.
pub fn time_briefly(stream: &Stream, mut call: impl FnMut() -> flashweld::Result<()>) -> flashweld::Result<f64> {
    let mut capture = |calls: usize| stream.capture(|| (0..calls).try_for_each(|_| call()));
    let single = capture(1)?;
    let mut fastest = replay(stream, &single)?;
    let start = Instant::now();
    while start.elapsed() < BRIEF_WARM_UP {
        fastest = fastest.min(replay(stream, &single)?);
    }
    if fastest >= SLOW_CALL {
        return Ok(fastest.as_secs_f64());
    }
    let calls = (BRIEF_GRAPH_TIME.div_duration_f64(fastest).ceil() as usize).clamp(1, MAX_CALLS);
    let graph = capture(calls)?;
    Ok(median(BRIEF_SAMPLING, || replay(stream, &graph))? / calls as f64)
}

fn replay(stream: &Stream, graph: &Graph) -> flashweld::Result<Duration> {
    static LAST_BUSY: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last_busy = LAST_BUSY.lock().unwrap_or_else(PoisonError::into_inner);
    let run = || stream.replay(graph).and_then(|()| stream.synchronize());
    if last_busy.is_none_or(|then| then.elapsed() > REST) {
        wake(stream.device().info().kind, run)?;
    }
    let start = Instant::now();
    run()?;
    Ok(last_busy.insert(Instant::now()).duration_since(start))
}

fn median(
    (time, fewest): (Duration, usize),
    mut sample: impl FnMut() -> flashweld::Result<Duration>,
) -> flashweld::Result<f64> {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < fewest || (samples.len() < MOST_SAMPLES && start.elapsed() < time) {
        samples.push(sample()?);
    }
    samples.sort();
    Ok(samples[samples.len() / 2].as_secs_f64())
}

/// The bytes a second at which the device scans over a gigabyte.
pub fn read_limit(device: &Device) -> anyhow::Result<f64> {
    const PIECE_WORDS: usize = 1 << 22;
    const PIECES: usize = 65;
    let stream = device.stream()?;
    let mut piece = vec![0u32; PIECE_WORDS];
    Random::new(0).fill(&mut piece);
    // A buffer holds an odd number of copies of the piece, so that their XOR is the piece's.
    let fitting = device.info().max_buffer_bytes.map_or(PIECES, |bytes| bytes / size_of_val(&piece[..]));
    let pieces = (fitting.clamp(1, PIECES) - 1) | 1;
    let words = pieces * PIECE_WORDS;
    let source = Buffer::from_slice(device, &piece)?;
    let fill = |_| {
        let mut buffer = Buffer::zeros(device, words)?;
        for start in (0..words).step_by(PIECE_WORDS) {
            stream.copy(source.view(), buffer.slice_mut(start..start + PIECE_WORDS)?)?;
        }
        Ok(buffer)
    };
    let buffers = (0..PIECES.div_ceil(pieces)).map(fill).collect::<flashweld::Result<Vec<_>>>()?;

    let (plan, mut output) = (Scan { words }.plan(device)?, Buffer::zeros(device, Scan::OUTPUTS)?);
    let seconds =
        time(&stream, Pace::THOROUGH, &buffers, |buffer| plan.run(&stream, buffer.view(), output.view_mut()))?;
    let [read, written] = [stream.to_vec(output.view())?, piece].map(|words| words.iter().fold(0, |a, b| a ^ b));
    ensure!(read == written, "the scan that measures the read limit gave {read:#010x}, not {written:#010x}");
    let limit = (words * size_of::<u32>()) as f64 / seconds;
    eprintln!("read limit: {:.1} GB/s", limit / 1e9);
    Ok(limit)
}
