//! `check` and the op benchmarks, as a user runs them.

#[path = "../../flashweld-llm/tests/common/mod.rs"]
mod common;

use std::process::{Command, Output};

use serde_json::Value;

fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flashweld"));
    command.args(arguments.split(' ')).args(["--device", "cpu", "--threads", "2"]);
    command
}

/// The stdout of a command that must succeed and name its device.
fn results(arguments: &str) -> String {
    let Output { status, stdout, stderr } = command(arguments).output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success() && stderr.contains("device: cpu"), "{stderr}");
    String::from_utf8(stdout).unwrap()
}

/// The op and the way of each line that a benchmark prints, whose figures must agree with each other.
fn timed(arguments: &str) -> Vec<String> {
    let summarize = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        let [us, rate, share, limit] =
            ["us", "gb_per_s", "share_of_limit", "limit_gb_per_s"].map(|key| line[key].as_f64().unwrap());
        assert!(us > 0.0 && (share * limit / rate - 1.0).abs() < 1e-9, "{line}");
        assert_eq!(line["gain_of_fused"].is_null(), line["way"] == "fused", "{line}");
        format!("{} {}", line["op"].as_str().unwrap(), line["way"].as_str().unwrap())
    };
    results(&format!("bench {arguments} --json")).lines().map(summarize).collect()
}

#[test]
fn check_runs_the_cases_that_a_filter_selects() {
    let stdout = results("check --filter Scan --verbose");
    assert_eq!(stdout.lines().filter(|line| line.starts_with("ok    scan")).count(), 2, "{stdout}");
    assert!(stdout.contains("2 passed, 0 failed"), "{stdout}");
}

#[test]
fn bad_requests_fail_with_their_cause() {
    for (arguments, cause) in [
        ("check --filter nonesuch", "no case's name contains `nonesuch`"),
        ("bench matmul --type q4_k --columns 576", "Q4_K needs a multiple of 256 columns, not 576"),
        ("bench matmul --type iq1_s", "`iq1_s` is not one of"),
        ("bench matmul --tokens 1,200000", "200000 is not in 1..=8192"),
        ("bench matmul --kernel tiled:64", "`tiled:64` is not auto, streaming"),
        ("bench sweep --tokens 9-3", "the range 9-3 runs backwards"),
        ("bench sweep --matrix-rate 0", "the matrix rate must be from 0.001"),
        ("bench matmul --matrix-rate 100", "--plot <FILE.svg>"),
        ("bench sweep --results Cargo.toml --report-only", "cannot read the results in Cargo.toml"),
        ("tune --synthetic llama-3b:q4_0", "a synthetic model is"),
        ("bench decode --length 4000000000", "and the limit is"),
        ("bench fused --heads 7 --kv-heads 2", "7 query heads do not divide among 2 KV heads"),
        ("bench decode --head-dim 12", "a multiple of 8 for f16, not 12"),
        ("bench decode --kv tq4 --head-dim 24", "a multiple of 16 for tq4, not 24"),
        ("bench decode --kv f16/tq7", "`tq7` is not one of"),
        ("bench decode --synthetic llama-1b:q4_0 --heads 4", "cannot be used with"),
        ("bench decode --queries 17", "1 to 16 queries, not 17"),
        ("bench attention --head-dim 192/513", "1 to 512 dimensions of a value, not 513"),
        ("bench attention --head-dim 0", "1 to 512 dimensions of a query, not 0"),
        ("bench attention --length 0", "1 to 268435456 queries, not 0"),
        ("bench attention --heads 7 --kv-heads 2 --algorithm naive", "7 query heads do not divide among 2 KV heads"),
        ("bench attention --quantized int8-block", "`block` is not tensor, blockN"),
        ("bench attention --quantized int8/int4 --length 64", "both be rotated, or neither"),
        ("bench attention --quantized int8 --backward", "cannot be used with"),
        ("bench attention --length 200000 --mask bias", "and the limit is"),
    ] {
        let Output { status, stdout, stderr } = command(arguments).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(!status.success() && stdout.is_empty() && stderr.contains(cause), "{arguments}: {stderr}");
    }
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let Output { status, stderr, .. } = command("check --filter scan --verbose").stdout(writer).output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.success() && !stderr.contains("pipe"), "{stderr}");
}

#[test]
fn benchmarks_show_each_way() {
    assert_eq!(timed("matmul --rows 17 --columns 96"), ["matmul fused", "matmul unfused", "matmul naive"]);
    assert_eq!(timed("matmul --type f16,q8_0 --rows 5 --columns 32 --tokens 1,3 --no-baselines"), ["matmul fused"; 4]);
    assert_eq!(
        timed("fused --hidden 64 --heads 2 --kv-heads 1 --head-dim 16 --feed-forward 40 --tokens 2"),
        ["qkv fused", "qkv unfused", "gate-up fused", "gate-up unfused"]
    );
    assert_eq!(
        timed("decode --heads 2 --kv-heads 1 --head-dim 8 --length 70 --sequences 2 --no-baselines"),
        ["decode fused"]
    );
}

#[test]
fn decode_compares_formats_with_f16_and_with_the_chain() {
    let shape = "decode --heads 4 --kv-heads 2 --head-dim 64 --length 640 --queries 3";
    assert_eq!(
        timed(&format!("{shape} --kv tq8,tq4 --recode")),
        ["decode fused", "decode unfused", "encode pages fused", "decode pages fused"]
    );
    let stdout = results(&format!("bench {shape} --kv tq4/f16 --no-baselines --json"));
    let [f16, tq4]: [Value; 2] =
        Vec::from_iter(stdout.lines().map(|line| serde_json::from_str(line).unwrap())).try_into().unwrap();
    assert_eq!((&f16["kv"], &f16["bytes_per_token"]), (&"f16".into(), &512.0.into()));
    // Nine pages of codes, scales and means, and 68 exact rows.
    assert_eq!(tq4["bytes_per_token"], f64::from(9 * 2 * (4096 + 256 + 128) + 68 * 512) / 640.0);
    let [slow, fast, speedup] = [&f16["us"], &tq4["us"], &tq4["speedup_over_f16"]].map(|value| value.as_f64().unwrap());
    assert!((speedup * fast / slow - 1.0).abs() < 1e-9, "{stdout}");
}

#[test]
fn decode_times_a_models_step_both_ways() {
    let folder = tempfile::tempdir().unwrap();
    common::Tiny::floats(common::LLAMA).gguf().save(&folder.path().join("tiny.gguf"));
    let mut command = command("bench decode tiny.gguf --kv tq4 --length 100 --sequences 2 --json");
    let Output { status, stdout, stderr } = command.current_dir(&folder).output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    let line: Value = serde_json::from_slice(&stdout).unwrap();
    let [us, unfused_us, saved, launches, unfused_launches] =
        ["us", "unfused_us", "share_saved", "launches", "unfused_launches"].map(|key| line[key].as_f64().unwrap());
    assert!((us / unfused_us + saved - 1.0).abs() < 1e-9 && launches < unfused_launches, "{line}");
}

#[test]
fn kernels_are_compared_by_name_and_a_refusal_stops_no_other() {
    let arguments = "bench fused --hidden 64 --heads 2 --kv-heads 1 --head-dim 16 --feed-forward 40 --tokens 69-70";
    let Output { status, stdout, stderr } = command(&format!("{arguments} --kernel naive,all")).output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!status.success() && stderr.contains("n=70, naive: QKV: the naive kernel"), "{stderr}");
    assert_eq!(stdout.lines().filter(|line| line.contains("  auto ") && line.ends_with('*')).count(), 4, "{stdout}");
}

#[test]
fn tuning_a_device_without_choices_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let Output { status, stdout, .. } = command("tune").env("FLASHWELD_CACHE", folder.path()).output().unwrap();
    assert!(status.success() && stdout.starts_with(b"nothing to tune: cpu"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_sweep_resumes_from_its_results_and_draws_them() {
    let folder = tempfile::tempdir().unwrap();
    let sweep = |options: &str| -> Vec<Value> {
        let arguments = format!("bench sweep --model llama-1b --op output --results sweep.jsonl --json {options}");
        let Output { status, stdout, stderr } = command(&arguments).current_dir(&folder).output().unwrap();
        assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
        serde_json::Deserializer::from_slice(&stdout).into_iter().map(Result::unwrap).collect()
    };
    let first = sweep("--type q4_0 --tokens 1,5");
    let second = sweep("--type q4_0,f16 --tokens 1,5 --matrix-rate 0.001");
    assert_eq!((first.len(), &first[1]["shares_compared"]), (2, &0.into()));
    assert_eq!((&second[0]["us"], &second[1]["type"]), (&first[0]["us"], &"F16".into()));
    assert_eq!((&second[2]["steps_compared"], &second[2]["shares_compared"]), (&2.into(), &2.into()));
    assert_eq!((&second[0]["in_f32"], &second[1]["in_f32"]), (&false.into(), &true.into()));
    // The file now has two matrix rates, of which the later holds for both series.
    let report = sweep("--report-only --plot sweep.svg");
    assert_eq!(report.len(), 3);
    assert!([&report[..2], &second[..2]].concat().iter().all(|series| series["limit_tflop_per_s"] == 0.001));
    let svg = std::fs::read_to_string(folder.path().join("sweep.svg")).unwrap();
    assert!(svg.contains("llama-1b output, 2048 × 2048") && svg.contains(">F16<"), "{svg}");
}

#[test]
fn every_benchmark_draws_a_bar_for_each_result() {
    let folder = tempfile::tempdir().unwrap();
    common::Tiny::floats(common::LLAMA).gguf().save(&folder.path().join("<a>&\u{1}.gguf"));
    for (arguments, texts) in [
        ("model <a>&\u{1}.gguf -p 8 -n 4 -r 1", ["model &lt;a&gt;&amp; .gguf, f16 cache<", ">pp8<", ">tg4<"]),
        ("decode <a>&\u{1}.gguf --length 9", ["&lt;a&gt;&amp; .gguf<", "9 keys, n=1, fused<", "n=1, unfused<"]),
        ("matmul --rows 512 --columns 512 --kernel auto,streaming", ["measured in", "n=1, auto<", "n=1, streaming<"]),
        ("attention --length 64 --batch 1 --causal no,yes --matrix-rate 4", ["bf16 at 2.00", "L=64, ", "causal, "]),
    ] {
        let output = command(&format!("bench {arguments} --plot plot.svg")).current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let svg = std::fs::read_to_string(folder.path().join("plot.svg")).unwrap();
        assert!(texts.iter().all(|text| svg.contains(text)) && svg.matches(", limit ").count() == 2, "{svg}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_bad_plot_fails_first_and_a_failed_run_keeps_the_old_one() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("folder.svg")).unwrap();
    std::fs::write(folder.path().join("old.svg"), "old").unwrap();
    let failure = |arguments: &str| {
        let Output { status, stderr, .. } = command(arguments).current_dir(&folder).output().unwrap();
        assert!(!status.success(), "{arguments}");
        String::from_utf8(stderr).unwrap()
    };
    for bench in ["model --synthetic llama-8b:q4_0", "matmul", "fused", "decode", "attention", "sweep"] {
        for path in ["missing/plot.svg", "folder.svg", "plot.svg/", "model.gguf"] {
            let stderr = failure(&format!("bench {bench} --plot {path}"));
            assert!(stderr.starts_with(&format!("error: cannot write {path}: ")), "{stderr}");
        }
    }
    assert!(failure("bench decode --head-dim 12 --plot old.svg").contains("a multiple of 8"));
    assert_eq!(std::fs::read(folder.path().join("old.svg")).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

fn attention_lines(arguments: &str) -> Vec<Value> {
    let stdout = results(&format!("bench attention {arguments} --json"));
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn attention_counts_visible_work() {
    let shape = "--batch 3 --heads 2 --head-dim 24/16 --length 100";
    for (options, scores) in [
        ("--algorithm naive,tiled,flash --mask boolean --dtype f32", vec![10_000.0; 3]),
        ("--causal no,yes --mask bias --mask-per-head --soft-cap 5", vec![10_000.0, 5000.0]),
        ("--window 1 --subtiling off,on --dtype f16", vec![298.0; 2]),
        ("--queries 2 --kv-heads 1", vec![200.0]),
    ] {
        let lines = attention_lines(&format!("{shape} {options}"));
        assert_eq!(lines.len(), scores.len(), "{options}");
        for (line, scores) in lines.iter().zip(scores) {
            let [us, rate, error] = ["us", "tflop_per_s", "error"].map(|key| line[key].as_f64().unwrap());
            assert!((us * rate * 1e6 / (scores * 6.0 * 80.0) - 1.0).abs() < 1e-9, "{line}");
            assert!(error > 0.0 && error < 0.01, "{line}");
        }
    }
}

#[test]
fn the_backward_pass_counts_five_products() {
    let shape = "--backward --batch 2 --heads 4 --kv-heads 2 --head-dim 24/16 --length 100 --dropout 0.2";
    let [given, exact] = ["", " --exact-forward"].map(|option| attention_lines(&format!("{shape}{option}")).remove(0));
    for line in [&given, &exact] {
        let [us, rate, error] = ["us", "tflop_per_s", "error"].map(|key| line[key].as_f64().unwrap());
        assert!((us * rate * 1e6 / (2.5 * 10_000.0 * 8.0 * 80.0) - 1.0).abs() < 1e-9, "{line}");
        assert!(error > 0.0 && error < 0.01 && line["errors"].as_array().unwrap().len() == 3, "{line}");
    }
    assert_ne!(given["errors"], exact["errors"]);
}

#[test]
fn every_strategy_is_timed_beside_floats() {
    let lines = attention_lines("--quantized --batch 1 --heads 2 --head-dim 64 --length 200");
    let error = |strategy: &str| lines.iter().find(|line| line["strategy"] == strategy).unwrap()["error"].as_f64();
    assert!(lines[0]["strategy"].is_null() && lines[1..].iter().all(|line| line["gain_over_floats"].is_f64()));
    let errors =
        [lines[0]["error"].as_f64(), error("int8"), error("int8-tensor"), error("int4"), error("int4/int4/int4")];
    assert!(errors.is_sorted(), "{errors:?}");
}

#[test]
fn attention_shows_a_refusal_beside_the_other_algorithms() {
    let lines = attention_lines("--algorithm naive,flash --length 50000 --heads 1 --head-dim 8 --window 3");
    assert!(lines[0]["refused"].as_str().unwrap().contains("2500000000 scores"), "{}", lines[0]);
    assert!(lines[1]["us"].is_f64(), "{}", lines[1]);
}
