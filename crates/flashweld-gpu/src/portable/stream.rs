//! An adapter's one order of work. Launches wait until the host needs a result, so that a decode step is one submission.

use std::{
    iter,
    num::NonZeroU64,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::{Duration, Instant},
};

use cubecl::wgpu::wgpu;
use flashweld_core::{Error, Result};

use super::{
    memory::{Piece, Range},
    shader::{Passing, Shader},
};
use crate::{
    kernels::{collective::GRID_WIDTH, operands::Setting},
    schedule::Launch,
};

/// The room for a launch's settings and lengths, or for its addresses.
const RECORD_BYTES: usize = 512;
/// The room for the records of one submission, which no decode step fills.
pub(super) const RECORDS_BYTES: usize = 2048 * RECORD_BYTES;
/// A system takes a GPU for hung when one submission runs for seconds. So after this many launches that each have more
/// tokens than a decode step has sequences, what waits is submitted.
const HEAVY_LAUNCHES: usize = 16;
const HEAVY_TOKENS: u32 = 64;
/// The uploads that may be on their way at a time, each of which has a copy in host memory.
const UPLOAD_BYTES: usize = 256 << 20;
/// The most bytes that go to the device, or come from it, at once.
pub(super) const TRANSFER_BYTES: usize = 32 << 20;
/// Waking from a sleep takes a good share of a decode step, so a wait for a GPU spins this long first.
const SPIN: Duration = Duration::from_millis(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);

/// Set when something has finished, to whether it succeeded.
pub(super) type Signal = Arc<OnceLock<bool>>;

pub(super) struct Stream {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    spin: Duration,
    /// The records of the launches, and a copy that can be bound as a uniform.
    records: Piece,
    uniforms: wgpu::Buffer,
    /// Why the device can no longer be used.
    failure: Arc<OnceLock<String>>,
    waiting: Mutex<Waiting>,
}

/// What has not been submitted.
#[derive(Default)]
struct Waiting {
    // Declared first, since a pass must end before its encoder does.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    records: Vec<u8>,
    /// The records that are on the device. A decode step's are those of the one before.
    written: Vec<u8>,
    has_uniforms: bool,
    heavy: usize,
    uploaded: usize,
    submissions: usize,
}

impl Waiting {
    fn encoder(&mut self, device: &wgpu::Device) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| device.create_command_encoder(&Default::default()))
    }

    /// Adds a record, and says where.
    fn record(&mut self, contents: impl Iterator<Item = u32>) -> usize {
        let start = self.records.len();
        self.records.extend(contents.flat_map(u32::to_le_bytes));
        self.records.resize(start + RECORD_BYTES, 0);
        start
    }
}

fn binding((index, range): (usize, Range<'_>)) -> wgpu::BindGroupEntry<'_> {
    let size = NonZeroU64::new(range.bytes.max(1).next_multiple_of(size_of::<u32>()) as u64);
    let resource =
        wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer: range.buffer, offset: range.offset, size });
    wgpu::BindGroupEntry { binding: index as u32, resource }
}

impl Stream {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue, records: Piece, is_software: bool) -> Self {
        let failure = Arc::<OnceLock<String>>::default();
        let (lost, refused) = (failure.clone(), failure.clone());
        device.set_device_lost_callback(move |why, message| {
            _ = lost.set(format!("the device was lost ({why:?}) {message}"))
        });
        device.on_uncaptured_error(Arc::new(move |error| _ = refused.set(error.to_string())));
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
        let uniforms = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: RECORDS_BYTES as u64,
            usage,
            mapped_at_creation: false,
        });
        let spin = if is_software { Duration::ZERO } else { SPIN };
        Self { device, queue, spin, records, uniforms, failure, waiting: Mutex::default() }
    }

    /// Whether the device can still be used.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |reason| Err(Error::Driver { call: "the GPU", reason: reason.trim().into() }))
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `buffers` are in the order of the shader's arguments.
    pub fn launch(&self, shader: &Shader, launch: &Launch, buffers: &[Range<'_>]) {
        let waiting = &mut *self.lock();
        let lengths = buffers
            .iter()
            .zip(&*shader.arguments)
            .map(|(range, argument)| (range.bytes / argument.element_bytes) as u32);
        let record = self.records.range(waiting.record(launch.settings.into_iter().chain(lengths)), RECORD_BYTES);
        let ranges = || buffers.iter().copied().chain([record]);
        let addresses = || ranges().flat_map(|range| [range.address as u32, (range.address >> 32) as u32]);
        let group = |layout, entries: &[_]| {
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
        };
        let group = match &shader.passing {
            Passing::Immediate => None,
            Passing::Uniform(layout) => {
                waiting.has_uniforms = true;
                let offset = waiting.record(addresses()) as u64;
                Some(group(layout, &[binding((0, Range { buffer: &self.uniforms, offset, ..record }))]))
            }
            Passing::Bound(layout) => Some(group(layout, &ranges().enumerate().map(binding).collect::<Vec<_>>())),
        };

        let mut pass = waiting
            .pass
            .take()
            .unwrap_or_else(|| waiting.encoder(&self.device).begin_compute_pass(&Default::default()).forget_lifetime());
        pass.set_pipeline(&shader.pipeline);
        match group {
            Some(group) => pass.set_bind_group(0, &group, &[]),
            None => pass.set_immediates(0, bytemuck::cast_slice(&addresses().collect::<Vec<_>>())),
        }
        if !matches!(shader.passing, Passing::Bound(_)) {
            // wgpu cannot see through addresses, so it is told which buffers need barriers.
            let firsts = ranges()
                .enumerate()
                .filter(|(index, range)| ranges().take(*index).all(|other| other.buffer != range.buffer));
            let state = wgpu::BufferUses::STORAGE_READ_WRITE;
            pass.transition_resources(
                firsts.map(|(_, range)| wgpu::BufferTransition { buffer: range.buffer, state }),
                iter::empty(),
            );
        }
        let (cubes, width) = (launch.cubes(), GRID_WIDTH as u32);
        pass.dispatch_workgroups(cubes.min(width), cubes.div_ceil(width), 1);
        waiting.pass = Some(pass);

        waiting.heavy += usize::from(launch.settings[Setting::Tokens.index()] > HEAVY_TOKENS);
        if waiting.heavy == HEAVY_LAUNCHES || waiting.records.len() + 2 * RECORD_BYTES > RECORDS_BYTES {
            self.submit(waiting);
        }
    }

    fn submit(&self, waiting: &mut Waiting) {
        if waiting.has_uniforms {
            self.queue.write_buffer(&self.uniforms, 0, &waiting.records);
        }
        if !waiting.written.starts_with(&waiting.records) {
            let Range { buffer, offset, .. } = self.records.range(0, 0);
            self.queue.write_buffer(buffer, offset, &waiting.records);
            waiting.written.clone_from(&waiting.records);
        }
        waiting.records.clear();
        (waiting.pass, waiting.has_uniforms, waiting.heavy) = (None, false, 0);
        waiting.submissions += 1;
        self.queue.submit(waiting.encoder.take().map(wgpu::CommandEncoder::finish));
    }

    /// The range is whole words.
    pub fn clear(&self, range: Range<'_>) {
        self.lock().encoder(&self.device).clear_buffer(range.buffer, range.offset, Some(range.bytes as u64));
    }

    /// The range is whole words.
    pub fn write(&self, range: Range<'_>, contents: &[u8]) -> Result<()> {
        for (index, part) in contents.chunks(TRANSFER_BYTES).enumerate() {
            let mut waiting = self.lock();
            // wgpu puts a write before the next submission, so what came earlier must have gone.
            if waiting.encoder.is_some() {
                self.submit(&mut waiting);
            }
            self.queue.write_buffer(range.buffer, range.offset + (index * TRANSFER_BYTES) as u64, part);
            waiting.uploaded += part.len();
            if waiting.uploaded > UPLOAD_BYTES {
                waiting.uploaded = 0;
                drop(waiting);
                self.synchronize()?;
            }
        }
        self.check()
    }

    /// A buffer that [`Stream::fetch`] can fill.
    pub fn host_buffer(&self, bytes: usize) -> wgpu::Buffer {
        let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    /// Submits all that waits, with a copy of a range of whole words. The buffer is mapped once the signal is set.
    pub fn fetch(&self, range: Range<'_>, host: &wgpu::Buffer) -> Signal {
        let (mut waiting, signal) = (self.lock(), Signal::default());
        waiting.encoder(&self.device).copy_buffer_to_buffer(range.buffer, range.offset, host, 0, range.bytes as u64);
        self.submit(&mut waiting);
        let mapped = signal.clone();
        host.map_async(wgpu::MapMode::Read, .., move |outcome| _ = mapped.set(outcome.is_ok()));
        signal
    }

    pub fn synchronize(&self) -> Result<()> {
        let signal = Signal::default();
        let done = signal.clone();
        self.submit(&mut self.lock());
        self.queue.on_submitted_work_done(move || _ = done.set(true));
        self.wait(&signal)
    }

    /// It polls, since a blocking wait that times out while another thread submits can fail an assertion in wgpu 30.
    pub fn wait(&self, signal: &Signal) -> Result<()> {
        let start = Instant::now();
        loop {
            // wgpu panics here when the driver reports a lost device.
            let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(wgpu::PollType::Poll)));
            if polled.is_err() || signal.get() == Some(&false) {
                self.failure.get_or_init(|| "the device was lost".into());
            }
            self.check()?;
            match start.elapsed() {
                _ if signal.get().is_some() => return Ok(()),
                waited if waited < self.spin => thread::yield_now(),
                waited => thread::sleep((waited / 100).min(LONGEST_SLEEP)),
            }
        }
    }

    #[cfg(test)]
    pub fn submissions(&self) -> usize {
        self.lock().submissions
    }
}
