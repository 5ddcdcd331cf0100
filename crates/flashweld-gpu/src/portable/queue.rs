//! Launches and copies. Launches wait until the host needs a result, so that a decode step is one submission.

use std::{any::Any, cell::Cell, future::Future, pin::Pin};

use cubecl::{
    bytes::Bytes,
    future::block_on,
    server::{Handle, ServerError},
};
use flashweld_core::{
    Result,
    backend::{Call, Mailbox, Memory, Queue},
    operand::{Role, Span},
};

use super::{
    adapter::{Adapter, failed},
    shader::Shader,
};
use crate::{
    Target,
    kernels::{
        copy::{self, CopyRows},
        operands::Setting,
    },
    planned::launches,
    schedule::pieces::copy_rows,
};

/// A system takes a GPU for hung when one submission runs for seconds. So after this many launches that each have more
/// tokens than a decode step has sequences, what waits is submitted.
const HEAVY_LAUNCHES: usize = 16;
const HEAVY_TOKENS: u32 = 64;
const WORD: usize = size_of::<u32>();

/// One buffer, or those of a matrix in [pieces](crate::schedule::pieces).
pub(super) struct Allocation {
    pub pieces: Vec<Handle>,
    pub piece_bytes: usize,
}

impl Allocation {
    pub fn whole(handle: Handle) -> Self {
        Self { pieces: vec![handle], piece_bytes: usize::MAX }
    }
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        0
    }
}

/// Bytes `start..end` of the allocation that a span is in. They are within one piece.
fn handle_of(span: &Span, start: usize, end: usize) -> Handle {
    let Allocation { pieces, piece_bytes } = (&*span.memory as &dyn Any).downcast_ref().expect("the span is of this device");
    let (piece, first) = (&pieces[start / piece_bytes], start / piece_bytes * piece_bytes);
    piece.clone().offset_start((start - first) as u64).offset_end(piece.size_in_used() - (end - first) as u64)
}

pub(super) struct Submitter {
    pub adapter: &'static Adapter,
    pub alignment: usize,
    pub target: Target,
    pub copy: Shader,
    pub heavy: Cell<usize>,
}

impl Submitter {
    /// The smallest aligned range around a span, and the span's offset in it. wgpu binds and copies only such ranges.
    fn around(&self, span: &Span) -> (Handle, usize) {
        let within = span.offset % self.alignment;
        (handle_of(span, span.offset - within, (span.offset + span.bytes).next_multiple_of(self.alignment)), within)
    }

    fn fetch(&self, handle: Handle) -> Result<Bytes> {
        self.adapter.lock().read_one(handle).map_err(|error| failed("reading a buffer", error))
    }
}

fn is_in_words(span: &Span) -> bool {
    span.offset.is_multiple_of(WORD) && span.bytes.is_multiple_of(WORD)
}

impl Queue for Submitter {
    unsafe fn run(&self, calls: &[Call]) -> Result<()> {
        let client = self.adapter.lock();
        for call in calls {
            for (launch, shader) in launches::<Shader>(call) {
                let spans = shader.arguments.iter().map(|argument| launch.span(argument.role, &call.operands));
                shader.launch(&client, launch, spans.map(|span| handle_of(&span, span.offset, span.offset + span.bytes)));
                self.heavy.update(|count| count + usize::from(launch.settings[Setting::Tokens.index()] > HEAVY_TOKENS));
                if self.heavy.get() == HEAVY_LAUNCHES {
                    self.heavy.set(0);
                    client.flush().map_err(|error| failed("submitting", error))?;
                }
            }
        }
        Ok(())
    }

    unsafe fn write(&self, target: &Span, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        let (handle, contents) = if is_in_words(target) {
            (handle_of(target, target.offset, target.offset + target.bytes), source.to_vec())
        } else {
            let (handle, within) = self.around(target);
            let mut contents = self.fetch(handle.clone())?.to_vec();
            contents[within..][..source.len()].copy_from_slice(source);
            (handle, contents)
        };
        self.adapter.lock().write(&handle, Bytes::from_bytes_vec(contents));
        Ok(())
    }

    unsafe fn read(&self, source: &Span, target: &mut [u8]) -> Result<()> {
        if !target.is_empty() {
            let (handle, within) = self.around(source);
            target.copy_from_slice(&self.fetch(handle)?[within..][..source.bytes]);
        }
        Ok(())
    }

    unsafe fn copy(&self, source: &Span, target: &Span) -> Result<()> {
        if source.bytes > 0 && is_in_words(source) && is_in_words(target) {
            let ((from, from_offset), (to, to_offset)) = (self.around(source), self.around(target));
            let launch = copy_rows(CopyRows { add: false, target: self.target }, 1, source.bytes / WORD)
                .with(copy::SOURCE_START, (from_offset / WORD) as u32)
                .with(copy::TARGET_START, (to_offset / WORD) as u32);
            let buffers = self.copy.arguments.iter().map(|argument| if argument.role == Role::Input { &from } else { &to });
            self.copy.launch(&self.adapter.lock(), &launch, buffers.cloned());
            return Ok(());
        }
        let mut contents = vec![0; source.bytes];
        // SAFETY: the caller's contract covers both spans, and `contents` is as long as each.
        unsafe {
            self.read(source, &mut contents)?;
            self.write(target, &contents)
        }
    }

    unsafe fn post(&self, source: &Span, target: &mut dyn Mailbox) -> Result<()> {
        let posted: &mut Posted = (target as &mut dyn Any).downcast_mut().expect("the mailbox is of this device");
        // A staging buffer must be unmapped before it is used again, so no copy is abandoned.
        posted.collect()?;
        if source.bytes > 0 {
            let (handle, within) = self.around(source);
            let _submitting = self.adapter.lock();
            posted.pending = Some((Box::pin(self.adapter.reader.read_async(vec![handle])), within));
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        block_on(self.adapter.lock().sync()).map_err(|error| failed("synchronizing", error))
    }
}

type Reading = Pin<Box<dyn Future<Output = Result<Vec<Bytes>, ServerError>> + Send>>;

pub(super) struct Posted {
    adapter: &'static Adapter,
    contents: Vec<u8>,
    /// A read that has been submitted, and where the contents are in it.
    pending: Option<(Reading, usize)>,
}

impl Posted {
    pub fn new(adapter: &'static Adapter, bytes: usize) -> Self {
        Self { adapter, contents: vec![0; bytes], pending: None }
    }
}

impl Mailbox for Posted {
    fn collect(&mut self) -> Result<&[u8]> {
        if let Some((reading, within)) = self.pending.take() {
            let (_waiting, bytes) = (self.adapter.lock(), self.contents.len());
            let read = block_on(reading).map_err(|error| failed("reading a buffer", error))?;
            self.contents.copy_from_slice(&read[0][within..][..bytes]);
        }
        Ok(&self.contents)
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        // A failure has no one left to tell.
        let _ = self.collect();
    }
}
