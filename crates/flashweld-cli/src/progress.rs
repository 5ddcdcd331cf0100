//! Progress on stderr. Bars are drawn only on a terminal, and are cleared when they are dropped.

use std::{
    io::{IsTerminal, stderr},
    sync::{
        LazyLock, Once,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anstream::eprintln;
use flashweld::{Device, DeviceKind};
use flashweld_llm::Progress;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// A wait that is shorter than this needs no explanation.
const PATIENCE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(250);

/// Kernels compile while weights load, so two bars can be up at once.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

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
    let bar = progress_bar("{decimal_bytes} of {decimal_total_bytes}");
    move |Progress { task, done, total }| {
        if bar.message() != task {
            bar.set_length(total);
            bar.set_message(task.to_owned());
            bar.reset_eta();
        }
        bar.set_position(done);
    }
}

/// A bar that appears only if its work lasts, so that quick work does not flicker.
fn styled(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear);
    if stderr().is_terminal() {
        let waiting = bar.downgrade();
        thread::spawn(move || {
            thread::sleep(PATIENCE / 2);
            waiting.upgrade().into_iter().for_each(|bar| BARS.add(bar).tick());
        });
    }
    bar
}

/// Lives while kernels may be planned. If a GPU spends more than a moment compiling them, it says so.
pub struct Planning(Option<(Sender<()>, JoinHandle<()>)>);

impl Planning {
    pub fn on(device: &Device) -> Self {
        static EXPLAINED: Once = Once::new();
        let (device, compiled) = (device.clone(), device.compilations());
        Self((device.info().kind != DeviceKind::Cpu).then(|| {
            let (alive, dropped) = mpsc::channel();
            let watch = move || {
                while dropped.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                    if device.compilations() > compiled {
                        let later = if device.info().kind == DeviceKind::Cuda {
                            "; later runs find them in a cache"
                        } else {
                            ""
                        };
                        let explain = || eprintln!("note: compiling kernels for this GPU{later}");
                        BARS.suspend(|| EXPLAINED.call_once(explain));
                        let _spinner = spinner("compiling");
                        _ = dropped.recv();
                    }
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
