//! Progress on stderr. Bars are drawn only on a terminal, and are cleared when they are dropped.

use std::{
    sync::{
        Once,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anstream::eprintln;
use flashweld::{Device, DeviceKind};
use flashweld_llm::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A wait that is shorter than this needs no explanation.
const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);

/// A bar that ends with `counts`, which is a piece of an indicatif template.
pub fn progress_bar(counts: &str) -> ProgressBar {
    styled(&format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left"))
}

/// A line that counts the seconds of work whose size is not known.
pub fn spinner(task: &'static str) -> ProgressBar {
    let spinner = styled("{msg} {spinner} {elapsed}").with_message(task);
    spinner.enable_steady_tick(TICK);
    spinner
}

/// Shows downloads and loads, one after another.
pub fn byte_progress() -> impl FnMut(Progress<'_>) {
    let bar = progress_bar("{bytes} of {total_bytes}");
    move |Progress { task, done, total }| {
        if bar.message() != task {
            bar.set_length(total);
            bar.set_message(task.to_owned());
            bar.reset_eta();
        }
        bar.set_position(done);
    }
}

fn styled(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Lives while kernels are planned. If that takes a GPU more than a moment, it says why.
pub struct Planning(Option<(Sender<()>, JoinHandle<()>)>);

impl Planning {
    pub fn on(device: &Device) -> Self {
        static EXPLAINED: Once = Once::new();
        let kind = device.info().kind;
        Self((kind != DeviceKind::Cpu).then(|| {
            let (alive, dropped) = mpsc::channel();
            let watch = move || {
                if dropped.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                    let later =
                        if kind == DeviceKind::Cuda { "; they are kept, so later runs start at once" } else { "" };
                    EXPLAINED.call_once(|| eprintln!("note: compiling this model's kernels for the GPU{later}"));
                    let _spinner = spinner("compiling");
                    _ = dropped.recv();
                }
            };
            (alive, thread::spawn(watch))
        }))
    }
}

impl Drop for Planning {
    /// Waits until the spinner is gone, so that it erases no later output.
    fn drop(&mut self) {
        if let Some((alive, watcher)) = self.0.take() {
            drop(alive);
            _ = watcher.join();
        }
    }
}
