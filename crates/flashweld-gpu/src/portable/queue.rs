//! Calls and copies, as work on the adapter's stream.

use std::{any::Any, sync::Mutex};

use cubecl::wgpu::wgpu;
use flashweld_core::{
    Error, Result,
    backend::{Call, Mailbox, Queue},
    operand::{Role, Span},
};

use super::{
    memory::Range,
    shader::Shader,
    stream::{Signal, Stream, TRANSFER_BYTES},
};
use crate::{
    Target,
    kernels::copy::{self, CopyRows},
    planned::launches,
    schedule::pieces::copy_rows,
};

const WORD: usize = size_of::<u32>();

pub(super) struct Submitter {
    pub stream: &'static Stream,
    pub alignment: usize,
    pub target: Target,
    pub copy: Shader,
}

fn is_in_words(span: &Span) -> bool {
    span.offset.is_multiple_of(WORD) && span.bytes.is_multiple_of(WORD)
}

impl Submitter {
    fn fetch(&self, range: Range<'_>, target: &mut [u8]) -> Result<()> {
        for (index, part) in target.chunks_mut(TRANSFER_BYTES).enumerate() {
            let mut posted = Posted::new(self.stream, part.len());
            posted.request(range.part(index * TRANSFER_BYTES, part.len()))?;
            part.copy_from_slice(posted.collect()?);
        }
        Ok(())
    }
}

impl Queue for Submitter {
    unsafe fn run(&self, calls: &[Call]) -> Result<()> {
        for call in calls {
            for (launch, shader) in launches::<Shader>(call) {
                let spans: Vec<_> =
                    shader.arguments.iter().map(|argument| launch.span(argument.role, &call.operands)).collect();
                self.stream.launch(shader, launch, &spans.iter().map(Range::of).collect::<Vec<_>>());
            }
        }
        self.stream.check()
    }

    unsafe fn write(&self, target: &Span, source: &[u8]) -> Result<()> {
        if is_in_words(target) {
            return self.stream.write(Range::of(target), source);
        }
        let (words, within) = Range::of(target).widened(WORD);
        // Two threads may each write a part of one word.
        static REWRITING: Mutex<()> = Mutex::new(());
        let (_rewriting, mut contents) = (REWRITING.lock(), vec![0; words.bytes]);
        self.fetch(words, &mut contents)?;
        contents[within..][..source.len()].copy_from_slice(source);
        self.stream.write(words, &contents)
    }

    unsafe fn read(&self, source: &Span, target: &mut [u8]) -> Result<()> {
        self.fetch(Range::of(source), target)
    }

    unsafe fn copy(&self, source: &Span, target: &Span) -> Result<()> {
        if source.bytes == 0 || !is_in_words(source) || !is_in_words(target) {
            let mut contents = vec![0; source.bytes];
            self.fetch(Range::of(source), &mut contents)?;
            // SAFETY: the caller's contract covers the target, and the contents are as long as it.
            return unsafe { self.write(target, &contents) };
        }
        // wgpu does not copy within one buffer, which two allocations may share.
        let [(from, from_offset), (to, to_offset)] =
            [source, target].map(|span| Range::of(span).widened(self.alignment));
        let launch = copy_rows(CopyRows { add: false, target: self.target }, 1, source.bytes / WORD)
            .with(copy::SOURCE_START, (from_offset / WORD) as u32)
            .with(copy::TARGET_START, (to_offset / WORD) as u32);
        let buffers: Vec<_> =
            self.copy.arguments.iter().map(|argument| if argument.role == Role::Input { from } else { to }).collect();
        self.stream.launch(&self.copy, &launch, &buffers);
        self.stream.check()
    }

    unsafe fn post(&self, source: &Span, target: &mut dyn Mailbox) -> Result<()> {
        let posted: &mut Posted = (target as &mut dyn Any).downcast_mut().expect("the mailbox is of this device");
        posted.request(Range::of(source))
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }
}

pub(super) struct Posted {
    stream: &'static Stream,
    host: wgpu::Buffer,
    contents: Vec<u8>,
    /// A copy that has been submitted, and where the contents are in it.
    pending: Option<(Signal, usize)>,
}

impl Posted {
    pub fn new(stream: &'static Stream, bytes: usize) -> Self {
        Self {
            stream,
            host: stream.host_buffer(bytes.next_multiple_of(WORD) + WORD),
            contents: vec![0; bytes],
            pending: None,
        }
    }

    fn request(&mut self, range: Range<'_>) -> Result<()> {
        // The buffer must be unmapped before it is filled again.
        self.collect()?;
        let (words, within) = range.widened(WORD);
        self.pending = Some((self.stream.fetch(words, &self.host), within));
        Ok(())
    }
}

impl Mailbox for Posted {
    fn collect(&mut self) -> Result<&[u8]> {
        if let Some((signal, within)) = self.pending.take() {
            self.stream.wait(&signal)?;
            let mapped = self
                .host
                .get_mapped_range(..)
                .map_err(|error| Error::Driver { call: "reading a buffer", reason: error.to_string() })?;
            let bytes = self.contents.len();
            self.contents.copy_from_slice(&mapped[within..][..bytes]);
            drop(mapped);
            self.host.unmap();
        }
        self.stream.check()?;
        Ok(&self.contents)
    }
}
