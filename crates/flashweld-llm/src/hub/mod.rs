//! Finds a model by name: a local path, or a repository on the Hugging Face hub, kept in the hub's usual cache.

mod choice;
mod download;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use download::Download;
use hf_hub::Cache;

use crate::{
    Error, Progress, Result,
    checkpoint::weight_files,
    error::{ensure, one_line},
};

/// The files of a folder without which its model cannot run, besides the weights.
const NEEDED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];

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

/// `owner/name`, or `owner/name:tag`.
#[derive(Clone, Copy)]
struct Request<'a> {
    /// As it was given.
    name: &'a str,
    repository: &'a str,
    tag: Option<&'a str>,
}

impl Hub {
    /// Follows `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` (or the saved token), `HF_TOKEN_PATH`,
    /// `HF_HUB_OFFLINE` and `XDG_CACHE_HOME`.
    pub fn from_env() -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name| variable(name).map(PathBuf::from);
        let user_cache = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
        let usual = home.map(|home| Cache::new(home.join("hub")));
        let saved_token = || {
            let path = folder("HF_TOKEN_PATH").or_else(|| Some(usual.as_ref()?.token_path()))?;
            Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        };
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: folder("HF_HUB_CACHE").or_else(|| Some(usual.as_ref()?.path().clone())),
            token: variable("HF_TOKEN").or_else(saved_token),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")),
        }
    }

    /// The path `name` if it exists. Otherwise the folder of the repository `owner/name`, or the GGUF file that
    /// `owner/name:Q4_K_M` picks in it by its type or its whole name. What is whole in the cache needs no network.
    pub fn locate(&self, name: &Path, report: &mut dyn FnMut(Progress<'_>)) -> Result<PathBuf> {
        let request = name.to_str().and_then(Request::parse);
        // On Windows a colon makes the question itself fail.
        if name.try_exists().or_else(|error| request.map(|_| false).ok_or(error)).map_err(Error::io(name))? {
            return Ok(name.into());
        }
        let no_id =
            || not_found(&name.to_string_lossy(), "is not a Hugging Face id (`owner/name` or `owner/name:Q4_K_M`)");
        let request = request.ok_or_else(no_id)?;
        let no_cache = || not_found(request.name, "there is no home folder to download it into: set HF_HOME");
        let cache = self.cache.as_deref().ok_or_else(no_cache)?;
        if let Some(path) = snapshots(cache, request.repository).iter().find_map(|folder| request.whole_in(folder)) {
            return Ok(path);
        }
        ensure!(
            !self.offline,
            not_found(request.name, "is not in the Hugging Face cache: unset HF_HUB_OFFLINE to download it")
        );
        Download::new(self, cache, request, report).snapshot()
    }
}

impl<'a> Request<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (repository, tag) = name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)));
        let is_file = tag.is_none() && (name.ends_with(".gguf") || name.ends_with(".safetensors"));
        let is_id = is_plain_path(repository) && repository.split('/').count() == 2 && tag.is_none_or(is_plain_path);
        (is_id && !is_file).then_some(Self { name, repository, tag })
    }

    /// The model's path, if a snapshot has all its files.
    fn whole_in(self, folder: &Path) -> Option<PathBuf> {
        let Some(tag) = self.tag else {
            let weights = weight_files(folder).ok()?;
            let mut names = NEEDED.iter().map(Path::new).chain(weights.iter().map(PathBuf::as_path));
            return names.all(|name| folder.join(name).exists()).then(|| folder.into());
        };
        choice::choose(&files_under(folder, ""), tag).ok().map(|shards| folder.join(&shards[0]))
    }
}

/// The cached snapshots of a repository, with that of its main branch first. Files that were fetched at different times
/// lie in different ones.
fn snapshots(cache: &Path, repository: &str) -> Vec<PathBuf> {
    let root = cache.join(hf_hub::Repo::model(repository.into()).folder_name());
    let main = fs::read_to_string(root.join("refs/main")).unwrap_or_default();
    let entries = fs::read_dir(root.join("snapshots")).into_iter().flatten().flatten();
    let mut folders = Vec::from_iter(entries.map(|entry| entry.path()));
    folders.sort_by_key(|folder| (!folder.ends_with(main.trim()), folder.clone()));
    folders
}

/// The names of the files in a folder and below it, as the hub lists them.
fn files_under(folder: &Path, prefix: &str) -> Vec<String> {
    let names = |entry: fs::DirEntry| {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            return files_under(&entry.path(), &format!("{name}/"));
        }
        Vec::from_iter(entry.path().is_file().then_some(name))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(names).collect()
}

/// Whether a name can go into an address and a path as it is, and stays below where it is put.
fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|name| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.chars().all(|each| each.is_ascii_alphanumeric() || "-_.+".contains(each))
    })
}

fn not_found(name: &str, reason: impl ToString) -> Error {
    Error::NotFound { name: name.into(), reason: one_line(reason) }
}
