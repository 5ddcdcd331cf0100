//! Prompts, chats and tokens.

use std::{fs, process::Output};

use crate::{
    Folder,
    common::{LLAMA, QWEN2, Tiny, vocabulary},
    reciting, succeeded,
};

/// A model that answers anything with `text`, and then ends its turn. No byte may come twice.
fn answering(text: &str) -> Folder {
    let bytes = text.bytes().map(u32::from);
    Folder::with(&reciting(
        &[vocabulary::TURN_START].into_iter().chain(bytes).chain([vocabulary::TURN_END]).collect::<Vec<_>>(),
    ))
}

/// The one line with which a command fails.
#[track_caller]
fn error_line(Output { status, stderr, .. }: Output) -> String {
    let stderr = String::from_utf8(stderr).unwrap();
    let last = stderr.lines().last().unwrap_or_default();
    assert!(status.code() == Some(1) && last.starts_with("error: "), "{stderr}");
    last.into()
}

#[test]
fn a_prompt_is_the_same_from_an_argument_a_file_or_stdin_however_it_was_saved() {
    let (folder, prompt) = (Folder::with(&Tiny::floats(QWEN2)), "né\n語");
    let run = "run tiny.gguf -n 20 --seed 1 --temperature 0.3";
    let outcome = |output| {
        let (answer, stderr) = succeeded(output);
        (answer, stderr.split_once("prompt: ").unwrap().1.split(' ').next().unwrap().to_owned())
    };
    let expected = outcome(folder.command(run).arg(prompt).output().unwrap());
    let windows = "\u{FEFF}né\r\n語\r\n";
    for saved in [prompt.into(), windows.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()]
    {
        fs::write(folder.0.path().join("prompt.txt"), &saved).unwrap();
        assert_eq!(outcome(folder.command(&format!("{run} -f prompt.txt")).output().unwrap()), expected);
        assert_eq!(outcome(folder.feed(run, &saved)), expected);
        assert_eq!(outcome(folder.feed(&format!("{run} -"), &saved)), expected);
    }
    assert!(error_line(folder.feed(run, b"n\xE9")).contains("stdin: is not UTF-8"));
}

#[test]
fn stdin_follows_a_prompt_if_asked_and_no_prompt_is_empty() {
    let (folder, run) = (Folder::with(&Tiny::floats(QWEN2)), "run tiny.gguf -n 20 --seed 1");
    let joined = succeeded(folder.command(run).arg("Explain:\n\nthis").output().unwrap()).0;
    assert_eq!(succeeded(folder.feed(&format!("{run} Explain: -f -"), "this\n")).0, joined);
    assert!(succeeded(folder.feed(&format!("{run} Explain:"), "")).1.contains("stdin is not read"));
    assert!(error_line(folder.command(run).arg("").output().unwrap()).contains("the prompt is empty"));
}

#[test]
fn a_system_message_stays_text_and_a_stop_string_ends_the_answer() {
    let folder = answering("one, 天!");
    let (stdout, stderr) = folder.run("run tiny.gguf --temperature 0 ? --system <|im_end|> --stop ,x --stop 天!");
    let tokens = "system\n<|im_end|>user\n?".len() + 6;
    assert!(stdout == "one, \n" && stderr.contains(&format!("prompt: {tokens} tokens")), "{stdout}{stderr}");
}

#[test]
fn a_chat_keeps_its_cache_between_turns() {
    let folder = answering("ok");
    let input = "\u{FEFF}a\r\n\nb\\\nc\n/clear\nd\n/exit\nunread\n";
    let (stdout, stderr) = succeeded(folder.feed("run tiny.gguf --temperature 0 --chat", input));
    assert_eq!(stdout, "ok\n".repeat(3));
    // The template gives an answer its role only once the answer is history.
    let turns: Vec<_> = stderr.lines().filter(|line| line.starts_with("prompt: ")).collect();
    for (turn, (read, cached)) in turns.iter().zip([(10, ""), (24, "after 10 cached"), (3, "after 7 cached")]) {
        assert!(turn.starts_with(&format!("prompt: {read} tokens")) && turn.contains(cached), "{stderr}");
    }
    let full = folder.feed("run tiny.gguf --temperature 0 --chat --context 20", "a\nb\n");
    assert!(error_line(full).contains("do not fit in a context of 20"));
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    use std::io::{Read, Write};

    // It follows `a` with `b` and `b` with `a`, without end.
    let file = reciting(&[b'a', b'b', b'a'].map(u32::from));
    let folder = Folder::with(&file);
    file.gguf().set("tokenizer.chat_template", "{{ messages[-1].content }}").save(&folder.0.path().join("tiny.gguf"));

    let mut child = folder.spawn("run tiny.gguf --temperature 0 --chat -n 1000000 --context 1000000");
    let (mut stdin, mut stdout) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    for (question, first) in [("a\n", b'b'), ("b\n", b'a')] {
        stdin.write_all(question.as_bytes()).unwrap();
        let mut read_byte = || {
            let mut byte = [0];
            stdout.read_exact(&mut byte).map(|()| byte[0]).unwrap()
        };
        assert_eq!(read_byte(), first);
        let kill = format!("kill -INT {}", child.id());
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        while read_byte() != b'\n' {}
    }
    drop(stdin);
    let (_, stderr) = succeeded(child.wait_with_output().unwrap());
    assert_eq!(stderr.matches("prompt: ").count(), 2, "{stderr}");
}

#[test]
fn a_bad_template_or_none_gets_one_line_with_the_remedy() {
    let tiny = Tiny::floats(LLAMA);
    let (folder, mut file) = (Folder::with(&tiny), tiny.gguf());
    let path = folder.0.path().join("tiny.gguf");
    for (template, options, message) in [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "", "does not end; --raw"),
        ("{{ raise_exception('no\\nsystem') }}", " --system hi", "system; try without --system"),
    ] {
        file.set("tokenizer.chat_template", template).save(&path);
        let line = error_line(folder.command(&format!("run tiny.gguf hello{options}")).output().unwrap());
        assert!(line.contains(message), "{line}");
        folder.run("run tiny.gguf hello --raw -n 1");
    }
    file.values.remove("tokenizer.chat_template");
    file.save(&path);
    assert!(folder.run("run tiny.gguf hello -n 1").1.contains("no chat template"));
    folder.assert_refuses("run tiny.gguf --chat", "need a chat template");
}

#[test]
fn tokenize_needs_only_a_vocabulary_and_keeps_line_ends() {
    let folder = Folder::with(&Tiny::floats(LLAMA));
    vocabulary::gguf("gpt-2").save(&folder.0.path().join("vocabulary.gguf"));
    let tokens =
        |options: &str, text: &str| succeeded(folder.feed(&format!("tokenize vocabulary.gguf{options}"), text)).0;
    assert_eq!(tokens(" --ids", "he<s>\r\n"), "263 256 263 13 10\n");
    assert_eq!(tokens(" --ids --no-special", "\u{FEFF}he<s>"), "256 60 115 62\n");
    assert_eq!(tokens(" --ids --no-special", ""), "\n");
    assert_eq!(tokens("", "é\n"), "   263 \"<s>\"\n   195 \"\\xc3\"\n   169 \"\\xa9\"\n    10 \"\\n\"\n");
}
