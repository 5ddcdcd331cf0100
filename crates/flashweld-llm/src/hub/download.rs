//! Fetches a model's files into the hub's cache.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use hf_hub::Cache;
use serde::Deserialize;
use ureq::{
    Agent, Body,
    http::{Response, StatusCode},
    tls::{RootCerts, TlsConfig},
};

use super::{Hub, NEEDED, Request, choice, is_plain_path, not_found};
use crate::{
    Error, Progress, Result,
    checkpoint::{read_config, screen_header, weight_files},
    error::ensure,
};

const OPTIONAL: [&str; 3] = ["generation_config.json", "chat_template.jinja", "model.safetensors.index.json"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const BUFFER_BYTES: usize = 1 << 18;

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// One commit of a repository.
struct Snapshot {
    commit: String,
    files: Vec<String>,
    folder: PathBuf,
}

pub(super) struct Download<'a> {
    hub: &'a Hub,
    cache: &'a Path,
    request: Request<'a>,
    agent: Agent,
    report: &'a mut dyn FnMut(Progress<'_>),
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds where aws-lc takes minutes")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("flashweld/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(SILENCE_TIMEOUT))
        .build()
        .into()
}

impl<'a> Download<'a> {
    pub fn new(hub: &'a Hub, cache: &'a Path, request: Request<'a>, report: &'a mut dyn FnMut(Progress<'_>)) -> Self {
        Self { hub, cache, request, agent: agent(), report }
    }

    /// Fetches the model from the newest commit, and returns its path.
    pub fn snapshot(mut self) -> Result<PathBuf> {
        let address = format!("api/models/{}/revision/main", self.request.repository);
        let response = self.get(&address, 0).map_err(|error| self.failed(error))?;
        let body = response.into_body().read_to_vec().map_err(|error| self.failed(error))?;
        let Listing { sha, siblings } = serde_json::from_slice(&body).map_err(|error| self.unexpected(error))?;
        ensure!(is_plain_path(&sha) && !sha.contains('/'), self.unexpected(format!("`{sha}` is no commit")));

        let repository = Cache::new(self.cache.into()).model(self.request.repository.into());
        let files = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        let snapshot = Snapshot { folder: repository.pointer_path(&sha), commit: sha, files };
        let path = match self.request.tag {
            Some(tag) => self.gguf(&snapshot, tag)?,
            None => self.folder(&snapshot)?,
        };
        repository.create_ref(&snapshot.commit).map_err(|error| self.unwritable(error))?;
        Ok(path)
    }

    fn gguf(&mut self, snapshot: &Snapshot, tag: &str) -> Result<PathBuf> {
        let shards = choice::choose(&snapshot.files, tag).map_err(|reason| not_found(self.request.name, reason))?;
        shards.iter().try_for_each(|name| self.file(snapshot, name))?;
        Ok(snapshot.folder.join(&shards[0]))
    }

    /// The weights come last, so a folder that has them has all the others.
    fn folder(&mut self, snapshot: &Snapshot) -> Result<PathBuf> {
        let (id, has) = (self.request.name, |name: &str| snapshot.files.iter().any(|file| file == name));
        let lacks = |name: &str| match choice::choices(&snapshot.files) {
            tags if tags.is_empty() => {
                not_found(id, format!("its repository has no `{name}`: use one with safetensors or GGUF files"))
            }
            tags => not_found(id, format!("its repository has GGUF files: add a colon and one of {tags}")),
        };
        if let Some(name) = NEEDED.into_iter().find(|name| !has(name)) {
            return Err(lacks(name));
        }
        for name in NEEDED.into_iter().chain(OPTIONAL).filter(|name| has(name)) {
            self.file(snapshot, name)?;
        }
        read_config(&snapshot.folder)?;
        for name in weight_files(&snapshot.folder)?.iter().map(|name| name.to_string_lossy()) {
            ensure!(has(&name) && is_plain_path(&name), lacks(&name));
            self.file(snapshot, &name)?;
        }
        Ok(snapshot.folder.clone())
    }

    /// Fetches a file under a temporary name, carrying on from where an interrupted download stopped.
    fn file(&mut self, snapshot: &Snapshot, name: &str) -> Result<()> {
        let (path, partial_path) = (snapshot.folder.join(name), snapshot.folder.join(format!("{name}.partial")));
        if path.exists() {
            return Ok(());
        }
        let (mut partial, held) = open_locked(&partial_path).map_err(|error| self.unwritable(error))?;
        // Another process may have finished it while this one waited for the lock.
        if path.exists() {
            return Ok(());
        }

        // Asking for the last byte again keeps the range valid when the file is already complete.
        let resume_at = held.saturating_sub(1);
        let address = format!("{}/resolve/{}/{name}", self.request.repository, snapshot.commit);
        let response = self.get(&address, resume_at).map_err(|error| self.failed(error))?;
        let done = if response.status() == StatusCode::PARTIAL_CONTENT { resume_at } else { 0 };
        if done < held {
            partial
                .set_len(done)
                .and_then(|()| partial.seek(SeekFrom::Start(done)))
                .map_err(|error| self.unwritable(error))?;
        }

        let mut progress = Progress { task: name, done, total: done + response.body().content_length().unwrap_or(0) };
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
        // A GGUF file's header can show that the rest is not worth fetching.
        let mut screen_at = name.ends_with(".gguf").then_some(BUFFER_BYTES as u64);
        while let count @ 1.. = body.read(&mut buffer).map_err(|error| self.failed(error.into()))? {
            partial.write_all(&buffer[..count]).map_err(|error| self.unwritable(error))?;
            progress.done += count as u64;
            (self.report)(progress);
            if screen_at.is_some_and(|at| progress.done >= at) {
                let is_screened = screen_header(&partial_path).map_err(|error| self.renamed(error))?;
                screen_at = (!is_screened).then_some(2 * progress.done);
            }
        }
        partial.sync_all().and_then(|()| fs::rename(&partial_path, &path)).map_err(|error| self.unwritable(error))
    }

    /// Puts the model's name in the place of a temporary file's.
    fn renamed(&self, mut error: Error) -> Error {
        if let Error::Unsupported { path, .. } = &mut error {
            *path = self.request.name.into();
        }
        error
    }

    fn unwritable(&self, error: io::Error) -> Error {
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "free some space and try again, or set HF_HUB_CACHE to another disk"
            }
            _ => "set HF_HUB_CACHE to a folder that you can write to",
        };
        not_found(self.request.name, format!("it cannot be saved in {} ({error}): {remedy}", self.cache.display()))
    }

    fn get(&self, address: &str, first_byte: u64) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.get(format!("{}/{address}", self.hub.endpoint.trim_end_matches('/')));
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        if first_byte > 0 {
            request = request.header("Range", format!("bytes={first_byte}-"));
        }
        request.call()
    }

    fn failed(&self, error: ureq::Error) -> Error {
        let endpoint = &self.hub.endpoint;
        let reason = match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                let remedy = match self.hub.token {
                    None => "set HF_TOKEN for a gated or private one",
                    Some(_) => "that your token is valid and its account has accepted the model's licence",
                };
                format!("{endpoint} has no such open model (HTTP {status}); check the name, and {remedy}")
            }
            other => format!("its download from {endpoint} failed ({other}): try again to resume it"),
        };
        not_found(self.request.name, reason)
    }

    fn unexpected(&self, reason: impl std::fmt::Display) -> Error {
        not_found(
            self.request.name,
            format!("{} did not answer as a model hub does ({reason}): check HF_ENDPOINT", self.hub.endpoint),
        )
    }
}

/// Opens or creates a file that no other process then writes, and gives its length.
fn open_locked(path: &Path) -> io::Result<(File, u64)> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().create(true).truncate(false).write(true).open(path)?;
    file.lock()?;
    let len = file.metadata()?.len();
    Ok((file, len))
}
