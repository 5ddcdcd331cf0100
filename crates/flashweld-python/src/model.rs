//! The engine: text in, text out.

use std::{
    ops::ControlFlow,
    path::PathBuf,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use flashweld::Sampling;
use flashweld_llm::{Answer, Ending, Event, Hub, Limits, Message, Options, Prompt, TextModel};
use pyo3::prelude::*;

use crate::{
    device::{Device, in_parallel, pool},
    error::{Result, invalid},
};

/// How long Ctrl-C may go unnoticed.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "flashweld._native")]
pub struct Model {
    device: Device,
    model: TextModel,
}

/// `flashweld._model.Request`. It has messages, or else text.
#[derive(FromPyObject)]
struct Request {
    messages: Vec<(String, String)>,
    text: String,
    raw: bool,
    max_tokens: usize,
    stops: Vec<String>,
    sampling: (f32, u32, f32, f32, u64),
    kv: String,
    context: Option<usize>,
}

impl Model {
    fn answer(&self, request: Request, watch: impl FnMut(Event<'_>) -> ControlFlow<()>) -> Result<Answer> {
        let (temperature, top_k, top_p, min_p, seed) = request.sampling;
        let sampling = Sampling { temperature, top_k, top_p, min_p, seed };
        let options = Options { context: request.context, kv: request.kv.parse()?, sampling, ..Options::default() };
        let messages: Vec<_> = request.messages.iter().map(|(role, content)| Message { role, content }).collect();
        let prompt = match (messages.is_empty(), request.raw) {
            (true, true) => Prompt::Raw(&request.text),
            (true, false) => Prompt::Text(&request.text),
            (false, false) => Prompt::Chat(&messages),
            (false, true) => return Err(invalid("`raw` takes a string, not messages")),
        };
        let limits = Limits { tokens: request.max_tokens, stops: request.stops };
        Ok(self.model.generator(&options)?.generate(prompt, &limits, watch)?)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, device: Device, name: PathBuf, quantization: Option<&str>) -> Result<Self> {
        let quantization = quantization.map(str::parse).transpose()?;
        in_parallel(py, || {
            let path = Hub::from_env().locate(&name, &mut |_| {})?;
            Ok(Self { device, model: TextModel::load(device.get(), &path, quantization, &mut |_| {})? })
        })
    }

    #[getter]
    fn has_chat_template(&self) -> bool {
        self.model.tokenizer.chat_template().is_some()
    }

    /// Gives the text, why it ended, and the tokens of the prompt and of the answer. The model runs on another thread,
    /// so that this one can take signals and call `on_text` without holding it up.
    fn generate(
        &self,
        py: Python<'_>,
        request: Request,
        on_text: Option<Py<PyAny>>,
    ) -> Result<(String, &'static str, usize, usize)> {
        self.device.require_own_process("Model")?;
        let (pool, is_streamed, is_cancelled) = (pool(py)?, on_text.is_some(), &AtomicBool::new(false));
        let attend_to = |piece: Option<String>| {
            Python::attach(|py| {
                py.check_signals()?;
                on_text.as_ref().zip(piece).map_or(Ok(()), |(on_text, piece)| on_text.call1(py, (piece,)).map(drop))
            })
        };
        let mut outcome = Err(invalid("the model did not run"));
        py.detach(|| {
            let ((sender, pieces), outcome) = (mpsc::channel(), &mut outcome);
            let watch = move |event: Event<'_>| {
                if let (Event::Text(piece), true) = (event, is_streamed)
                    && !piece.is_empty()
                {
                    // Nobody listens once it is cancelled.
                    sender.send(piece.to_owned()).ok();
                }
                if is_cancelled.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            pool.in_place_scope(|scope| {
                scope.spawn(move |_| *outcome = self.answer(request, watch));
                loop {
                    match pieces.recv_timeout(SIGNAL_INTERVAL) {
                        Err(RecvTimeoutError::Disconnected) => return PyResult::Ok(()),
                        piece => attend_to(piece.ok()).inspect_err(|_| is_cancelled.store(true, Relaxed))?,
                    }
                }
            })
        })?;
        let answer = outcome?;
        let ending = match answer.ending {
            Ending::Finished => "finished",
            Ending::StopString => "stop",
            Ending::ContextFull => "context",
            Ending::Limit | Ending::Interrupted => "max_tokens",
        };
        Ok((answer.text, ending, answer.cached_tokens + answer.read_tokens, answer.drawn_tokens))
    }
}
