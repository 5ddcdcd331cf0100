//! The hub client, against a server on this machine.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
};

use flashweld_llm::{Checkpoint, Hub, Result};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::common::*;

/// Serves one folder as the repository `tests/tiny`.
struct Server {
    hub: Hub,
    served: PathBuf,
    /// The head of each request, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
    _folder: TempDir,
}

impl Server {
    fn start(shards: usize, changes: serde_json::Value) -> Self {
        let (folder, listener) = (tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let served = Tiny::floats(LLAMA).save_folder(&folder.path().join("served"), shards, changes);
        let port = listener.local_addr().unwrap().port();
        let endpoint = format!("http://127.0.0.1:{port}/");
        let cache = Some(folder.path().join("cache"));
        let hub = Hub { endpoint, cache, token: Some("test".into()), offline: false };
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (log, files) = (requests.clone(), served.clone());
        thread::spawn(move || {
            for mut connection in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&connection).lines().map(Result::unwrap);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let (status, headers, body) = answer(&files, &head, port);
                log.lock().unwrap().push(head.to_lowercase());
                let start = format!("HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}\r\n\r\n");
                // The client may hang up early.
                let _ = connection.write_all(&[start.into_bytes(), body].concat());
            }
        });
        Self { hub, served, requests, _folder: folder }
    }

    fn locate(&self, name: &str) -> Result<PathBuf> {
        self.hub.locate(name.as_ref(), &mut |_| {})
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// As the hub does, it sends the client to another host for GGUF files: here to itself, under another name. A file that
/// has one with the extension `cut` beside it ends early, once.
fn answer(files: &Path, head: &str, port: u16) -> (u16, String, Vec<u8>) {
    let whole = |status, body: Vec<u8>| (status, format!("Content-Length: {}", body.len()), body);
    let address = head.split(' ').nth(1).unwrap();
    if address == "/api/models/tests/tiny/revision/main" {
        let sibling = |entry: fs::DirEntry| json!({ "rfilename": entry.file_name().to_str() });
        let siblings: Vec<_> = fs::read_dir(files).unwrap().flatten().map(sibling).collect();
        let commit = fs::read_to_string(files.join("commit")).unwrap_or("c0ffee".into());
        return whole(200, json!({ "sha": commit, "siblings": siblings }).to_string().into());
    }
    let name = match address.split('/').collect::<Vec<_>>()[1..] {
        ["tests", "tiny", "resolve", _, name] if name.ends_with(".gguf") => {
            return (302, format!("Content-Length: 0\r\nLocation: http://localhost:{port}/store/{name}"), Vec::new());
        }
        ["tests", "tiny", "resolve", _, name] | ["store", name] => name,
        _ => return whole(404, Vec::new()),
    };
    let mut bytes = fs::read(files.join(name)).unwrap();
    let (status, headers, mut body) =
        match head.to_lowercase().lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')) {
            Some(first) => whole(206, bytes.split_off(first.parse().unwrap())),
            None => whole(200, bytes),
        };
    if fs::remove_file(files.join(name).with_extension("cut")).is_ok() {
        body.truncate(1000);
    }
    (status, headers, body)
}

#[test]
fn a_tag_picks_a_gguf_file_and_the_token_stays_with_the_hub() {
    let (mut server, file) = (Server::start(1, json!({})), Tiny::floats(LLAMA).gguf());
    for name in ["tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"] {
        file.save(&server.served.join(name));
    }
    let path = server.locate("tests/tiny:q4_k_m").unwrap();
    assert!(path.ends_with("snapshots/c0ffee/tiny-Q4_K_M.gguf") && fs::read(&path).unwrap() == file.bytes());
    let seen = |head: &String| (head.contains("host: localhost"), head.contains("authorization"));
    assert_eq!(Vec::from_iter(server.take_requests().iter().map(seen)), [(false, true), (false, true), (true, false)]);
    assert_refused(server.locate("tests/tiny:Q5_0"), "choose among Q4_K_M, Q8_0");

    // A later commit leaves the first file where it is.
    fs::write(server.served.join("commit"), "decaf").unwrap();
    assert!(server.locate("tests/tiny:Q8_0").unwrap().ends_with("decaf/tiny-Q8_0.gguf"));
    fs::remove_file(server.served.join("tokenizer.json")).unwrap();
    assert_refused(server.locate("tests/tiny"), "add a colon and one of Q4_K_M, Q8_0");
    server.hub.offline = true;
    assert_eq!(server.locate("tests/tiny:Q4_K_M").unwrap(), path);
    assert_refused(server.locate("tests/tiny:Q5_0"), "HF_HUB_OFFLINE");
}

#[test]
fn every_shard_is_fetched_and_a_broken_connection_is_resumed() {
    let (server, mut first) = (Server::start(1, json!({})), Tiny::floats(LLAMA).gguf());
    let mut second = gguf::Gguf::default();
    second.tensors = first.tensors.split_off("output_norm.weight");
    for (mut shard, index) in [(first, 0u16), (second, 1)] {
        let path = server.served.join(format!("tiny-F32-0000{}-of-00002.gguf", index + 1));
        shard.set("split.no", index).set("split.count", 2u16).save(&path);
    }
    fs::write(server.served.join("tiny-F32-00002-of-00002.cut"), "").unwrap();
    assert_refused(server.locate("tests/tiny:F32"), "try again to resume it");
    let path = server.locate("tests/tiny:F32").unwrap();
    assert!(server.take_requests().last().unwrap().contains("range: bytes=999-"));
    let logits = |model| reference::engine_logits(&model, &[1, 2]);
    assert_eq!(logits(load(&cpu(), &path)), logits(Tiny::floats(LLAMA).load(&cpu())));
}

#[test]
fn an_unsupported_gguf_file_is_refused_by_its_header() {
    let (server, mut file) = (Server::start(1, json!({})), Tiny::floats(Shape { hidden: 1024, ..LLAMA }).gguf());
    let bytes = file.set("llama.expert_count", 8u32).bytes();
    fs::write(server.served.join("tiny-F32.gguf"), &bytes).unwrap();
    let mut fetched = 0;
    let outcome = server.hub.locate("tests/tiny:F32".as_ref(), &mut |progress| fetched = progress.done);
    assert_refused(outcome, "tests/tiny:F32: a mixture of experts");
    assert!(fetched < bytes.len() as u64 / 4);
}

#[test]
fn a_cache_that_cannot_be_written_is_named_with_the_remedy() {
    let mut server = Server::start(1, json!({}));
    #[cfg(target_os = "linux")]
    {
        let weights = server.locate("tests/tiny").unwrap().join("model.safetensors");
        fs::remove_file(&weights).unwrap();
        std::os::unix::fs::symlink("/dev/full", weights.with_extension("safetensors.partial")).unwrap();
        assert_refused(server.locate("tests/tiny"), "free some space");
        assert!(!weights.exists());
    }
    // Not even root can make a folder in a file.
    server.hub.cache = Some(server.served.join("config.json"));
    assert_refused(server.locate("tests/tiny"), "set HF_HUB_CACHE to a folder that you can write to");
}

#[test]
fn a_repository_is_downloaded_once_into_the_usual_layout() {
    let server = Server::start(2, json!({}));
    let folder = server.locate("tests/tiny").unwrap();
    assert_eq!(folder, server.hub.cache.as_ref().unwrap().join("models--tests--tiny/snapshots/c0ffee"));
    assert_eq!(Checkpoint::open(&folder).unwrap().config().layers, LLAMA.layers);
    let requests = server.take_requests();
    assert!(requests.len() == 7 && requests.iter().all(|head| head.contains("authorization: bearer test")));

    assert_eq!(server.locate("tests/tiny").unwrap(), folder);
    assert_eq!(server.take_requests(), [""; 0]);
}

#[test]
fn an_interrupted_download_carries_on() {
    let server = Server::start(1, json!({}));
    let weights = server.locate("tests/tiny").unwrap().join("model.safetensors");
    let whole = fs::read(server.served.join("model.safetensors")).unwrap();
    fs::remove_file(&weights).unwrap();
    fs::write(weights.with_extension("safetensors.partial"), &whole[..1000]).unwrap();
    server.locate("tests/tiny").unwrap();
    assert!(server.take_requests().last().unwrap().contains("range: bytes=999-"));
    assert_eq!(fs::read(weights).unwrap(), whole);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let server = Server::start(1, json!({ "model_type": "mixtral" }));
    assert_refused(server.locate("tests/tiny"), "`mixtral`");
    assert!(!server.take_requests().concat().contains("safetensors"));
}

#[test]
fn a_refusal_asks_for_a_token_only_if_there_is_none() {
    let mut server = Server::start(1, json!({}));
    assert_refused(server.locate("tests/gated"), "has accepted the model's licence");
    server.hub.token = None;
    assert_refused(server.locate("tests/gated"), "set HF_TOKEN");
}

#[test]
fn a_local_model_needs_no_cache() {
    let mut server = Server::start(1, json!({}));
    server.hub.cache = None;
    assert_eq!(server.locate(server.served.to_str().unwrap()).unwrap(), server.served);
    assert_refused(server.locate("tests/tiny"), "set HF_HOME");
}

#[test]
fn a_mistyped_path_is_reported_as_one() {
    let mut server = Server::start(1, json!({}));
    assert_refused(server.locate("models/typo"), "`models/typo` is not a file or folder here, and http");
    server.take_requests();
    for name in ["models/typo.gguf", "./typo", "typo", "../typo", "a/b/c"] {
        assert_refused(server.locate(name), "is not a file or folder here, and is not a Hugging Face id");
    }
    server.hub.offline = true;
    assert_refused(server.locate("tests/tiny"), "HF_HUB_OFFLINE");
    assert_eq!(server.take_requests(), [""; 0]);
}
