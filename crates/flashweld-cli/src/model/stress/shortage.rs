//! Fills the device with ballast, and gives a call that is refused a little more room until it works.

use anyhow::{Result, ensure};
use flashweld::{Buffer, Device, DeviceKind};
use flashweld_llm::{Checkpoint, Error, MemoryUse, Model, Options, Session};

use super::{ANSWER_TOKENS, SLACK_BYTES, prompts};
use crate::model::verdicts::Verdicts;

/// The sizes of the pieces of ballast.
const LEAST_BYTES: usize = 1 << 10;
const MOST_BYTES: usize = 1 << 30;
/// What a driver may need besides our buffers, and to round them up.
const DRIVER_BYTES: usize = 256 << 20;

/// Holds all of a device's memory but what it is told to leave. Without a device it holds nothing.
#[derive(Default)]
struct Ballast<'a> {
    device: Option<&'a Device>,
    pieces: Vec<Buffer<u8>>,
}

/// What a session drew, and the calls that were refused on the way.
struct Drawn {
    tokens: Vec<u32>,
    memory: MemoryUse,
    refused_starts: usize,
    refused_steps: usize,
}

pub fn check(
    verdicts: &mut Verdicts,
    device: &Device,
    checkpoint: &Checkpoint,
    options: &Options,
    fills: bool,
) -> Result<()> {
    ensure!(!fills || device.info().kind != DeviceKind::Cpu, "--fill needs a GPU: the system would end the process");
    let load = |device: &Device| Model::load(device, checkpoint, None, &mut |_| {});
    let expected = draw(&load(device)?, options, &mut Ballast::default())?;
    let MemoryUse { weights, cache, scratch } = expected.memory;
    let room = weights + 2 * (cache + scratch);

    let device = &if fills { device.clone() } else { device.limited_to(room) };
    let free = || device.free_bytes().unwrap_or(0) as i64;
    let free_at_first = free();
    // What is never needed is taken once, since that takes long on a large GPU.
    let bulk = if fills { take_all_but(device, room + DRIVER_BYTES)? } else { Vec::new() };
    let mut ballast = Ballast { device: Some(device), pieces: Vec::new() };

    ballast.leave(0)?;
    let (_, refused) = ballast.insist(|| Ok(Buffer::<u8>::zeros(device, weights / 2)?))?;
    verdicts.add(refused > 0, format!("memory: a buffer was refused {refused} times, and then made"));

    // As if another program took the memory once the load has seen that there is enough.
    ballast.pieces.clear();
    let mut squeezed = None;
    let halfway = Model::load(device, checkpoint, None, &mut |_| {
        squeezed.get_or_insert_with(|| ballast.leave(weights / 2));
    });
    let ran_out = matches!(halfway.map(drop), Err(ref error @ Error::Device(_)) if is_shortage(error));
    squeezed.transpose()?;
    let (model, refused) = ballast.insist(|| load(device))?;
    let outcome = if ran_out { "ran out" } else { "did not run out" };
    let finding = format!("memory: a load {outcome} halfway, was refused {refused} times, and then worked");
    verdicts.add(ran_out && refused > 0, finding);

    let Drawn { tokens, refused_starts, refused_steps, .. } = draw(&model, options, &mut ballast)?;
    let same = tokens.iter().zip(&expected.tokens).filter(|(a, b)| a == b).count();
    let finding = format!(
        "memory: with {refused_starts} starts and {refused_steps} steps refused, {same} of {} tokens were the same",
        expected.tokens.len()
    );
    verdicts.add(tokens == expected.tokens && refused_starts.min(refused_steps) > 0, finding);

    drop((model, ballast, bulk));
    let lost = (free_at_first - free()).max(0);
    verdicts.add(lost <= if fills { SLACK_BYTES } else { 0 }, format!("memory: {lost} bytes were not given back"));
    Ok(())
}

/// Fills a session with sequences, and steps until its cache has grown.
fn draw(model: &Model, options: &Options, ballast: &mut Ballast<'_>) -> Result<Drawn> {
    let (mut session, mut refused_starts) = ballast.insist(|| Session::new(model, options))?;
    let (mut tokens, mut draws, mut refused_steps) = (Vec::new(), Vec::new(), 0);
    for (prompt, seed) in prompts(model.config(), 0, options.sequences).iter().zip(0..) {
        let ((_, first), refused) = ballast.insist(|| session.add(prompt, seed))?;
        tokens.push(first);
        refused_starts += refused;
    }
    for _ in 1..ANSWER_TOKENS {
        refused_steps += ballast.insist(|| session.step(&mut draws))?.1;
        draws.drain(..).try_for_each(|draw| draw.token.map(|token| tokens.push(token)))?;
    }
    Ok(Drawn { tokens, memory: session.memory(), refused_starts, refused_steps })
}

impl Ballast<'_> {
    fn leave(&mut self, room: usize) -> Result<()> {
        self.pieces.clear();
        self.device.map_or(Ok(()), |device| take_all_but(device, room).map(|pieces| self.pieces = pieces))
    }

    /// Repeats a call until it has enough room, and then takes what is left. It also returns the refusals.
    fn insist<T>(&mut self, mut call: impl FnMut() -> flashweld_llm::Result<T>) -> Result<(T, usize)> {
        let (mut room, mut refusals) = (LEAST_BYTES, 0);
        loop {
            match call() {
                Err(error) if is_shortage(&error) && !self.pieces.is_empty() => self.leave(room)?,
                Err(error) => return Err(error.into()),
                Ok(value) if refusals == 0 => return Ok((value, 0)),
                Ok(value) => return self.leave(0).map(|()| (value, refusals)),
            }
            (room, refusals) = (room.saturating_add(room / 2), refusals + 1);
        }
    }
}

fn take_all_but(device: &Device, room: usize) -> Result<Vec<Buffer<u8>>> {
    let _spared = take(device, room)?;
    take(device, usize::MAX)
}

/// Allocates up to `bytes`, in ever smaller pieces.
fn take(device: &Device, mut bytes: usize) -> Result<Vec<Buffer<u8>>> {
    let (mut pieces, mut size) = (Vec::new(), MOST_BYTES);
    while size >= LEAST_BYTES {
        match (size <= bytes).then(|| Buffer::zeros(device, size).map_err(Error::from)) {
            None => size /= 2,
            Some(Err(error)) if is_shortage(&error) => size /= 2,
            Some(piece) => {
                pieces.push(piece?);
                bytes -= size;
            }
        }
    }
    Ok(pieces)
}

/// CUDA's driver also takes device memory for streams and graphs, and reports its lack under its own name.
fn is_shortage(error: &Error) -> bool {
    match error {
        Error::Device(flashweld::Error::Driver { reason, .. }) => reason.contains("OUT_OF_MEMORY"),
        other => matches!(other, Error::TooLarge { .. } | Error::Device(flashweld::Error::OutOfMemory { .. })),
    }
}
