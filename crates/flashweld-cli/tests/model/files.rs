//! `quantize`, `info` and `completions`.

use crate::{
    Folder,
    common::{LLAMA, Tiny},
};

#[test]
fn quantize_writes_a_file_that_runs_as_quantizing_at_load_does() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    let (stdout, stderr) = folder.run("quantize tiny.gguf out.gguf --type Q5_K_M");
    assert!(stdout.contains("(13 Q5_1, 3 Q8_0)") && stderr.contains("16 of 16 matrices"), "{stdout}{stderr}");
    let answer = |model: &str| folder.run(&format!("run {model} hello -n 30 --seed 1")).0;
    assert_eq!(answer("out.gguf"), answer("tiny.gguf --quantize q5_k_m"));
}

#[test]
fn a_folder_s_name_is_no_output() {
    Folder::with(&Tiny::floats(LLAMA)).assert_refuses("quantize tiny.gguf new/", "give the name of a file");
}

#[cfg(unix)]
#[test]
fn a_file_that_does_not_fit_leaves_nothing_behind() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    let script = r#"ulimit -f 16 && exec "$0" quantize tiny.gguf out.gguf"#;
    let mut shell = std::process::Command::new("sh");
    let output = shell.current_dir(&folder.0).args(["-c", script, env!("CARGO_BIN_EXE_flashweld")]).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && stderr.lines().count() == 1 && stderr.contains("make room"), "{stderr}");
    assert_eq!(std::fs::read_dir(&folder.0).unwrap().count(), 1);
}

#[test]
fn info_shows_kernels_and_the_memory_of_a_model() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    let (stdout, _) = folder.run("info tiny.gguf");
    // 1,024 tokens of two layers of f16 keys and values, each 32 wide.
    for fact in ["llama: 2 layers", "cpu: ", "memory, 1024 tokens", "cache 262.14 kB", "matmul, 512 tokens"] {
        assert!(stdout.contains(fact), "{stdout}");
    }
    let (stdout, _) = folder.run("info");
    assert!(stdout.contains("attention, 1 token") && !stdout.contains("memory, "), "{stdout}");
}

#[test]
fn completions_know_the_commands() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(folder.run(&format!("completions {shell}")).0.contains("no-special"));
    }
}
