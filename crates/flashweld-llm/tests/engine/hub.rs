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
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let cache = Some(folder.path().join("cache"));
        let hub = Hub { endpoint, cache, token: Some("test".into()), offline: false };
        let requests = Arc::new(Mutex::new(Vec::new()));
        let (log, files) = (requests.clone(), served.clone());
        thread::spawn(move || {
            for mut connection in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&connection).lines().map(Result::unwrap);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase();
                let (status, body) = answer(&files, &head);
                log.lock().unwrap().push(head);
                let start =
                    format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
                connection.write_all(&[start.into_bytes(), body].concat()).unwrap();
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

fn answer(files: &Path, head: &str) -> (u16, Vec<u8>) {
    let address = head.split(' ').nth(1).unwrap();
    if address == "/api/models/tests/tiny/revision/main" {
        let sibling = |entry: fs::DirEntry| json!({ "rfilename": entry.file_name().to_str() });
        let siblings: Vec<_> = fs::read_dir(files).unwrap().flatten().map(sibling).collect();
        return (200, json!({ "sha": "c0ffee", "siblings": siblings }).to_string().into());
    }
    let Some(name) = address.strip_prefix("/tests/tiny/resolve/c0ffee/") else { return (404, Vec::new()) };
    let mut bytes = fs::read(files.join(name)).unwrap();
    match head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')) {
        Some(first) => (206, bytes.split_off(first.parse().unwrap())),
        None => (200, bytes),
    }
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
