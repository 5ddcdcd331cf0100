//! Finds a model by name: a local path, or a repository on the Hugging Face hub, kept in the hub's usual cache.

use std::{
    env,
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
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

use crate::{
    Error, Progress, Result,
    checkpoint::{read_config, weight_files},
    error::ensure,
};

const NEEDED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 3] = ["generation_config.json", "chat_template.jinja", "model.safetensors.index.json"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

/// Where models come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    /// The server's address.
    pub endpoint: String,
    /// The folder of the cache. With none, only local paths are found.
    pub cache: Option<PathBuf>,
    /// The access token for gated and private repositories.
    pub token: Option<String>,
    /// Whether only the cache may be used.
    pub offline: bool,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Hub {
    /// Follows `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` (or the saved token), `HF_HUB_OFFLINE` and
    /// `XDG_CACHE_HOME`.
    pub fn from_env() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name| variable(name).map(PathBuf::from);
        let user_cache = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let usual = home.map(|home| Cache::new(home.join("hub")));
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: folder("HF_HUB_CACHE").or_else(|| Some(usual.as_ref()?.path().clone())),
            token: variable("HF_TOKEN").or_else(|| usual?.token()),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")),
        }
    }

    /// The path `name` if it exists, and otherwise the folder of the repository `owner/name`. A repository that is
    /// whole in the cache needs no network.
    pub fn locate(&self, name: &Path, report: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
        if name.try_exists().map_err(Error::io(name))? {
            return Ok(name.into());
        }
        let Some(id) = name.to_str().filter(|name| is_repository_id(name)) else {
            return Err(not_found(&name.to_string_lossy(), "is not a Hugging Face id (`owner/name`)"));
        };
        let no_cache = || not_found(id, "there is no home folder to download it into: set HF_HOME");
        let cache = self.cache.as_deref().ok_or_else(no_cache)?;
        let cached = Cache::new(cache.into()).model(id.into()).get(NEEDED[0]);
        if let Some(folder) = cached.as_deref().and_then(Path::parent).filter(|folder| is_whole(folder)) {
            return Ok(folder.into());
        }
        ensure!(!self.offline, not_found(id, "is not in the Hugging Face cache, while HF_HUB_OFFLINE is set"));
        Download { hub: self, cache, id, agent: agent(), report }.snapshot()
    }
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
}

fn is_repository_id(name: &str) -> bool {
    let is_file = name.ends_with(".gguf") || name.ends_with(".safetensors");
    !is_file && name.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

fn is_whole(folder: &Path) -> bool {
    NEEDED.iter().all(|name| folder.join(name).exists())
        && weight_files(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
}

fn not_found(name: &str, reason: impl ToString) -> Error {
    Error::NotFound { name: name.into(), reason: reason.to_string() }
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

struct Download<'a> {
    hub: &'a Hub,
    cache: &'a Path,
    id: &'a str,
    agent: Agent,
    report: &'a mut dyn FnMut(Progress<'_>),
}

impl Download<'_> {
    /// Fetches the files of one commit. The weights come last, so a folder that has them has all the others.
    fn snapshot(&mut self) -> Result<PathBuf> {
        let id = self.id;
        let response = self.get(&format!("api/models/{id}/revision/main"), 0).map_err(|error| self.failed(error))?;
        let body = response.into_body().read_to_vec().map_err(|error| self.failed(error))?;
        let Listing { sha, siblings } = serde_json::from_slice(&body).map_err(|error| self.unexpected(error))?;
        ensure!(is_plain_name(&sha), self.unexpected(format!("`{sha}` is no commit")));
        let has = |name: &str| siblings.iter().any(|sibling| sibling.rfilename == name);
        let lacks = |name: &str| not_found(id, format!("its repository has no `{name}`; only safetensors are fetched"));

        let repository = Cache::new(self.cache.into()).model(id.into());
        let folder = repository.pointer_path(&sha);
        if let Some(name) = NEEDED.into_iter().find(|name| !has(name)) {
            return Err(lacks(name));
        }
        fs::create_dir_all(&folder).map_err(Error::io(&folder))?;
        for name in NEEDED.into_iter().chain(OPTIONAL).filter(|name| has(name)) {
            self.file(&sha, &folder, name)?;
        }
        read_config(&folder)?;
        for name in weight_files(&folder)?.iter().map(|name| name.to_string_lossy()) {
            ensure!(has(&name), lacks(&name));
            self.file(&sha, &folder, &name)?;
        }
        repository.create_ref(&sha).map_err(Error::io(self.cache))?;
        Ok(folder)
    }

    /// Fetches a file under a temporary name, carrying on from where an interrupted download stopped.
    fn file(&mut self, commit: &str, folder: &Path, name: &str) -> Result<()> {
        let (path, partial_path) = (folder.join(name), folder.join(format!("{name}.partial")));
        if path.exists() {
            return Ok(());
        }
        let local = Error::io(&partial_path);
        let mut partial =
            File::options().create(true).truncate(false).write(true).open(&partial_path).map_err(&local)?;
        partial.lock().map_err(&local)?;
        // Another process may have finished it while this one waited for the lock.
        if path.exists() {
            return Ok(());
        }

        // Asking for the last byte again keeps the range valid when the file is already complete.
        let resume_at = partial.metadata().map_err(&local)?.len().saturating_sub(1);
        let address = format!("{}/resolve/{commit}/{name}", self.id);
        let response = self.get(&address, resume_at).map_err(|error| self.failed(error))?;
        let done = if response.status() == StatusCode::PARTIAL_CONTENT { resume_at } else { 0 };
        partial.set_len(done).and_then(|()| partial.seek(SeekFrom::Start(done))).map_err(&local)?;

        let mut progress = Progress { task: name, done, total: done + response.body().content_length().unwrap_or(0) };
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        while let count @ 1.. = body.read(&mut buffer).map_err(|error| self.failed(error.into()))? {
            partial.write_all(&buffer[..count]).map_err(&local)?;
            progress.done += count as u64;
            (self.report)(progress);
        }
        partial.sync_all().and_then(|()| fs::rename(&partial_path, &path)).map_err(&local)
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
                format!("{endpoint} has no such open model (HTTP {status}); a gated or private one needs HF_TOKEN")
            }
            other => format!("its download from {endpoint} failed: {other}"),
        };
        not_found(self.id, reason)
    }

    fn unexpected(&self, reason: impl std::fmt::Display) -> Error {
        not_found(self.id, format!("{} did not answer as a model hub does: {reason}", self.hub.endpoint))
    }
}
