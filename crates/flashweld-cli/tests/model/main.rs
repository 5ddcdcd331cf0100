//! The commands that run a model, through the binary.

#[path = "../../../flashweld-llm/tests/common/mod.rs"]
mod common;
mod files;
mod text;

use std::{
    fs,
    io::Write,
    process::{Child, Command, Output, Stdio},
};

use common::{GEMMA3, LLAMA, QWEN2, Tensor, Tiny, vocabulary};
use flashweld::WeightType;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// A folder with a tiny model in it as `tiny.gguf`, in which commands run.
struct Folder(TempDir);

impl Folder {
    fn with(tiny: &Tiny) -> Self {
        let folder = tempdir().unwrap();
        tiny.gguf().save(&folder.path().join("tiny.gguf"));
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        self.command_on("cpu", line)
    }

    fn command_on(&self, device: &str, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flashweld"));
        command.current_dir(&self.0).args(line.split(' ')).args(["--device", device, "--threads", "2"]);
        command
    }

    /// The stdout and stderr of a command that succeeds.
    #[track_caller]
    fn run(&self, line: &str) -> (String, String) {
        succeeded(self.command(line).output().unwrap())
    }

    /// Starts a command whose three streams are pipes.
    fn spawn(&self, line: &str) -> Child {
        self.command(line).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// What a command makes of this stdin.
    fn feed(&self, line: &str, input: impl AsRef<[u8]>) -> Output {
        let mut child = self.spawn(line);
        child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
        child.wait_with_output().unwrap()
    }

    #[track_caller]
    fn assert_refuses(&self, line: &str, cause: &str) {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(
            matches!(status.code(), Some(1 | 2)) && stdout.is_empty() && stderr.contains(cause),
            "{line}: {stderr}"
        );
    }
}

#[track_caller]
fn succeeded(output: Output) -> (String, String) {
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{stdout}{stderr}");
    (stdout, stderr)
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A model whose layers add nothing, and that follows each token of `script` with the next.
fn reciting(script: &[u32]) -> Tiny {
    let (mut tiny, hidden) = (Tiny::floats(LLAMA), LLAMA.hidden);
    let layers = tiny.tensors.iter_mut().filter(|(name, _)| name.starts_with("blk") && !name.contains("norm"));
    layers.for_each(|(_, tensor)| tensor.bytes.fill(0));
    for (name, ids) in [("token_embd.weight", script), ("output.weight", &script[1..])] {
        let mut rows = vec![0.0; vocabulary::SIZE * hidden];
        ids.iter().enumerate().for_each(|(place, &id)| rows[id as usize * hidden + place] = 1.0);
        tiny.tensors.insert(name.into(), Tensor::new(WeightType::F32, &[vocabulary::SIZE, hidden], &rows));
    }
    tiny
}

#[test]
fn run_streams_whole_characters_up_to_an_end_token() {
    let answer = "天🦀ok".bytes().map(u32::from);
    let script: Vec<u32> = [vocabulary::TURN_START].into_iter().chain(answer).chain([vocabulary::TEXT_END]).collect();
    let folder = Folder::with(&reciting(&script));
    let (stdout, stderr) = folder.run("run tiny.gguf --temperature 0 hello");
    assert_eq!(stdout, "天🦀ok\n");
    assert!(stderr.contains("device: cpu") && stderr.contains("answer: 10 tokens"), "{stderr}");
    assert_eq!(folder.run("run tiny.gguf --temperature 0 --raw 天").0, "🦀ok\n");

    let (stdout, stderr) = folder.run("run tiny.gguf --temperature 0 hello -n 5");
    assert!(stdout == "天\n" && stderr.contains("stopped after 5 tokens"), "{stdout}{stderr}");
    let (stdout, stderr) = folder.run("run tiny.gguf --temperature 0 --raw 天 --context 8");
    assert!(stdout == "🦀o\n" && stderr.contains("context of 8 tokens is full"), "{stdout}{stderr}");
}

#[test]
fn run_follows_the_seed_in_both_formats() {
    let tiny = Tiny::floats(QWEN2);
    let folder = Folder::with(&tiny);
    tiny.save_folder(&folder.0.path().join("saved"), 1, json!({}));
    let answer = |model: &str, seed: u32| {
        let sampling = "--temperature 0.9 --top-k 100 --top-p 0.95 --min-p 0.01";
        folder.run(&format!("run {model} hello -n 40 --quantize q8_0 {sampling} --seed {seed}")).0
    };
    assert_eq!(answer("tiny.gguf", 1), answer("saved", 1));
    assert_ne!(answer("tiny.gguf", 1), answer("tiny.gguf", 2));
}

#[test]
fn run_samples_unless_told_not_to_and_says_its_seed() {
    let mut tiny = Tiny::floats(QWEN2);
    // With all logits equal, only the noise chooses.
    tiny.tensors.get_mut("output.weight").unwrap().bytes.fill(0);
    let folder = Folder::with(&tiny);
    let run = |options: &str| folder.run(&format!("run tiny.gguf hello -n 40{options}"));
    let seed = |stderr: &str| stderr.trim_end().rsplit_once("; seed: ").map(|(_, seed)| seed.to_owned());

    let ((answer, first), (_, second)) = (run(""), run(""));
    assert_ne!(seed(&first), seed(&second));
    assert_eq!(run(&format!(" --seed {}", seed(&first).unwrap())).0, answer);

    let (greedy, stderr) = run(" --temperature 0");
    assert!(seed(&stderr).is_none() && !stderr.contains("do nothing"), "{stderr}");
    assert_eq!(run(" --temperature 0").0, greedy);
    assert_ne!(run(" --seed 1").0, greedy);

    let (_, stderr) = folder.run("bench model tiny.gguf -p 0 -n 1 --top-k 5");
    assert!(stderr.contains("do nothing without a --temperature"), "{stderr}");
}

#[test]
fn a_closed_stdout_ends_every_command_quietly() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    fs::write(folder.0.path().join("text.txt"), "abcdefghi\n".repeat(10)).unwrap();
    for line in [
        "run tiny.gguf hello",
        "run tiny.gguf hello --chat",
        "tokenize tiny.gguf",
        "tokenize tiny.gguf --ids",
        "quantize tiny.gguf out.gguf --type q8_0",
        "perplexity tiny.gguf text.txt --context 20",
        "bench model tiny.gguf -p 1 -n 1",
        "info tiny.gguf",
        "completions bash",
        "run --help",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (_, stderr) = succeeded(folder.command(line).stdout(writer).output().unwrap());
        assert!(stderr.lines().all(|line| line.starts_with("device: ") || line.contains("loaded in")), "{stderr}");
    }
}

#[cfg(unix)]
#[test]
fn a_stderr_that_closes_after_one_line_stops_nothing() {
    use std::io::{BufRead, BufReader};

    let folder = Folder::with(&Tiny::floats(LLAMA));
    // The text comes through stdin, so the note about its length is written only after stderr has closed.
    let mut child = folder.spawn("perplexity tiny.gguf /dev/stdin --context 20 --chunks 99");
    BufReader::new(child.stderr.take().unwrap()).read_line(&mut String::new()).unwrap();
    child.stdin.take().unwrap().write_all("abcdefghi\n".repeat(10).as_bytes()).unwrap();
    assert!(succeeded(child.wait_with_output().unwrap()).0.starts_with("perplexity "));
}

#[test]
fn mistakes_are_named() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    fs::write(folder.0.path().join("short.txt"), "abc").unwrap();
    for (line, cause) in [
        ("run typo.gguf hello", "`typo.gguf` is not a file or folder here"),
        ("run short.txt hello", "not a GGUF file"),
        ("run tiny.gguf hello --context 4", "do not fit in a context of 4"),
        ("run tiny.gguf hello --quantize q3_k", "not one of the types"),
        ("run tiny.gguf hello --temperature NaN", "temperature"),
        ("run tiny.gguf hello --kv tq7", "`tq7` is not one of f16"),
        ("run tiny.gguf", "the prompt is empty"),
        ("run tiny.gguf -f absent.txt", "absent.txt"),
        ("run tiny.gguf - -f short.txt", "not both"),
        ("run tiny.gguf hello --raw --system hi", "cannot be used with"),
        ("run tiny.gguf hello --stop=", "a value is required"),
        ("quantize tiny.gguf out.gguf --type Q3_K", "not one of the types"),
        ("quantize tiny.gguf ./tiny.gguf", "give the output another name"),
        ("tokenize short.txt", "not a GGUF file"),
        ("info tiny.gguf --context 0", "the context must be"),
        ("perplexity tiny.gguf short.txt", "has 4 tokens"),
        ("perplexity tiny.gguf absent.txt", "absent.txt"),
        ("bench model", "--synthetic"),
        ("bench model tiny.gguf -p 0 -n 0", "nothing to measure"),
        ("bench model tiny.gguf --depth 4000000000", "the context must be"),
        ("bench model tiny.gguf --requests 4", "--sequences"),
        ("bench model tiny.gguf --sequences 2 --requests 4 -n 0", "above 0"),
        ("run tiny.gguf hello --chunk-tokens 0", "prompt chunk must be 1 to"),
        ("check model tiny.gguf --layers 3", "has 2 layers"),
        ("check model tiny.gguf --sequences 3,0", "number of sequences"),
        ("check model tiny.gguf --text short.txt", "has 4 tokens"),
    ] {
        folder.assert_refuses(line, cause);
    }
}

#[test]
fn bench_prints_a_line_for_each_test_and_needs_no_tokenizer() {
    let tiny = Tiny::new(QWEN2, |_| WeightType::Q4_0);
    let (folder, mut file) = (Folder::with(&tiny), tiny.gguf());
    file.values.retain(|key, _| !key.starts_with("tokenizer"));
    file.set("tokenizer.ggml.model", "no_vocab").save(&folder.0.path().join("bare.gguf"));
    let tests = |options: &str| -> Vec<Value> {
        let lines = json_lines(&folder.run(&format!("bench model bare.gguf {options}")).0);
        assert!(lines.iter().all(|line| line["tokens_per_s"].as_f64().unwrap() > 0.0));
        lines.iter().map(|line| line["test"].clone()).collect()
    };
    assert_eq!(tests("--json"), ["pp512", "tg128"]);
    assert_eq!(tests("-p 0 -n 9 --depth 1100 --sequences 3 --json"), ["tg9"]);
    assert_eq!(tests("-p 1 -n 0 --json"), ["pp1"]);
    assert_eq!(tests("--sequences 3 --requests 10 -p 20 -n 9 --json"), ["rq10"]);

    let (stdout, stderr) = folder.run("bench model bare.gguf --sequences 8 --chunk-tokens 50 --json");
    let steps = &json_lines(&stdout)[1];
    assert!(steps["test"] == "tg64" && steps["depth"] == 128 && steps["chunk_tokens"] == 50, "{stdout}");
    assert_eq!(steps["cache_bytes"], 8 * 4 * QWEN2.layers * QWEN2.heads.page_elements() * 4);
    assert!(stderr.contains("device memory: weights"), "{stderr}");
    folder.assert_refuses("run bare.gguf hello", "has no tokenizer");
}

#[test]
fn a_synthetic_model_needs_no_file() {
    let (stdout, stderr) = Folder::with(&Tiny::floats(LLAMA)).run("bench model --synthetic llama-1b:q4_k_m -p 0 -n 1");
    assert!(stdout.starts_with("tg1 ") && stderr.contains("83 launches"), "{stdout}{stderr}");
}

#[test]
fn a_model_that_knows_nothing_has_its_vocabulary_as_perplexity() {
    let mut tiny = Tiny::floats(LLAMA);
    tiny.tensors.get_mut("output.weight").unwrap().bytes.fill(0);
    let folder = Folder::with(&tiny);
    fs::write(folder.0.path().join("text.txt"), "abcdefghi\r\n".repeat(10)).unwrap();
    for (chunks, scored) in [(2, 18), (99, 45)] {
        let (stdout, _) = folder.run(&format!("perplexity tiny.gguf text.txt --context 20 --chunks {chunks} --json"));
        let line = &json_lines(&stdout)[0];
        assert_eq!(line["tokens"], scored);
        assert!((line["perplexity"].as_f64().unwrap() - vocabulary::SIZE as f64).abs() < 1e-6, "{line}");
    }
}

#[test]
fn every_model_command_takes_a_coded_cache() {
    let folder = Folder::with(&Tiny::new(QWEN2, |_| WeightType::Q4_0));
    let text: String = (0..600).map(|index| char::from(b'a' + (index * index % 23) as u8)).collect();
    fs::write(folder.0.path().join("text.txt"), text).unwrap();
    let line = |command: &str| json_lines(&folder.run(&format!("{command} --json")).0).remove(0);

    let scored = |kv: &str| line(&format!("perplexity tiny.gguf text.txt --context 200{kv}"));
    let [plain, exact, fine, coarse] = ["", " --kv f16", " --kv tq8,tq6", " --kv tq3"].map(scored);
    assert!(plain.get("kl").is_none() && exact["kl"] == 0.0 && exact["same_top"] == 1.0, "{plain} {exact}");
    assert!(fine["kv"] == "tq8,tq6" && fine["kl"].as_f64() < coarse["kl"].as_f64(), "{fine} {coarse}");

    let bytes = |kv: &str| line(&format!("bench model tiny.gguf --depth 4000 -p 0 -n 70{kv}"))["cache_bytes"].as_u64();
    assert!(2 * bytes(" --kv tq4 --unfused-attention").unwrap() < bytes("").unwrap());
    assert!(folder.run("run tiny.gguf hello -n 100 --seed 1 --kv tq4").1.contains("answer: "));
    let (stdout, _) = folder.run("check model tiny.gguf --kv tq4 --sequences 3 --replays 10");
    assert!(stdout.contains("5 a layer"), "{stdout}");
}

#[test]
fn check_model_passes_a_good_model_and_fails_on_nan() {
    let mut tiny = Tiny::new(QWEN2, |_| WeightType::Q4_0);
    let (stdout, _) = Folder::with(&tiny).run("check model tiny.gguf --layers 1");
    assert_eq!(stdout.lines().filter(|line| line.starts_with("ok ")).count(), 19, "{stdout}");
    assert!(stdout.contains("8 a step of 1 layers, 5 a layer") && stdout.contains("1000 of 1000"), "{stdout}");

    // Only one logit of each token is NaN.
    let mut rows = tiny.tensors["output.weight"].floats();
    rows[0] = f32::NAN;
    tiny.tensors.insert("output.weight".into(), Tensor::new(WeightType::F32, &[vocabulary::SIZE, QWEN2.hidden], &rows));
    let folder = Folder::with(&tiny);
    for line in ["check model tiny.gguf --replays 1 --sequences 2", "run tiny.gguf hello"] {
        folder.assert_refuses(line, "logits are not numbers");
    }
}

#[test]
fn a_model_works_on_several_threads_and_after_running_out_of_memory() {
    for (shape, kv) in [(QWEN2, "f16"), (GEMMA3, "tq4")] {
        let folder = Folder::with(&Tiny::new(shape, |_| WeightType::Q4_0));
        let (stdout, _) = folder.run(&format!("check stress tiny.gguf --only threads,memory --sequences 3 --kv {kv}"));
        assert_eq!(stdout.lines().filter(|line| line.starts_with("ok ")).count(), 5, "{stdout}");
        assert!(stdout.contains("402 of 402 tokens") && stdout.contains(" 0 bytes were not given back"), "{stdout}");
        folder.assert_refuses("check stress tiny.gguf --only memory --fill", "needs a GPU");
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn a_tiny_model_runs_on_vulkan() {
    use common::reference::{FLOAT_TOLERANCE, QUANTIZED_TOLERANCE, assert_close, engine_logits};

    let device = flashweld::Device::open(flashweld::DeviceKind::Vulkan, None).unwrap();
    let tokens = common::random_tokens(0, 80);
    // Matrix instructions take a prompt's activations as f16, which errs 1/24 as much as 8 bits do. F32 weights avoid them.
    let cases = [
        (LLAMA, WeightType::F32, FLOAT_TOLERANCE),
        (LLAMA, WeightType::F16, FLOAT_TOLERANCE.hypot(QUANTIZED_TOLERANCE / 24.0)),
        (QWEN2, WeightType::Q4_0, QUANTIZED_TOLERANCE),
    ];
    for (shape, weight_type, tolerance) in cases {
        let tiny = Tiny::new(shape, |_| weight_type);
        assert_close(&tiny.reference(&tokens), &engine_logits(&tiny.load(&device), &tokens), tolerance);
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn check_model_passes_on_vulkan() {
    let folder = Folder::with(&Tiny::new(QWEN2, |_| WeightType::Q4_0));
    let (stdout, _) = succeeded(
        folder
            .command_on("vulkan", "check model tiny.gguf --replays 4 --chunk-tokens 64 --sequences 3")
            .output()
            .unwrap(),
    );
    assert!(stdout.contains("6 a layer (bound 6)"), "{stdout}");
}

#[test]
fn the_cache_is_where_the_hubs_own_tools_keep_it() {
    let tiny = Tiny::floats(LLAMA);
    let folder = Folder::with(&tiny);
    let repository = folder.0.path().join("cache/huggingface/hub/models--tests--tiny");
    fs::create_dir_all(repository.join("refs")).unwrap();
    fs::write(repository.join("refs/main"), "c0ffee").unwrap();
    tiny.save_folder(&repository.join("snapshots/c0ffee"), 1, json!({}));
    let mut command = folder.command("run tests/tiny hello -n 1");
    command.envs([("XDG_CACHE_HOME", "cache"), ("HF_HOME", ""), ("HF_HUB_CACHE", ""), ("HF_HUB_OFFLINE", "1")]);
    succeeded(command.output().unwrap());
    let elsewhere = command.env("HF_HOME", "elsewhere").output().unwrap();
    assert!(String::from_utf8_lossy(&elsewhere.stderr).contains("not in the Hugging Face cache"), "{elsewhere:?}");
}

/// The first run downloads 270 MB into the Hugging Face cache.
#[test]
fn a_real_model_answers_a_question() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    let mut command = folder.command("run HuggingFaceTB/SmolLM2-135M-Instruct --quantize q4_0 -n 24 --temperature 0");
    command.arg("What is the capital of France?");
    let (stdout, _) = succeeded(command.output().unwrap());
    assert!(stdout.starts_with("The capital of France is Paris"), "{stdout}");
    assert_eq!(succeeded(command.env("HF_HUB_OFFLINE", "1").output().unwrap()).0, stdout);
}
