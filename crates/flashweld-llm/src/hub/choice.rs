//! Picks a GGUF model among the files of a repository.

use std::collections::BTreeMap;

use super::is_plain_path;

/// Words in the names of GGUF files that accompany a model and are none.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix.gguf"];

/// The shards, in order, of the one model whose name has `tag` as a word or is `tag`. The error is the reason.
pub(super) fn choose(files: &[String], tag: &str) -> Result<Vec<String>, String> {
    let models = models(files);
    let wanted = split_name(tag).map_or(tag, |(stem, _)| stem).to_lowercase();
    let is_named = |stem: &str| stem.to_lowercase() == wanted || base_name(stem).to_lowercase() == wanted;
    let mut found = Vec::from_iter(models.iter().filter(|(stem, _)| is_named(stem)));
    if found.is_empty() {
        found.extend(models.iter().filter(|(stem, _)| has_word(&base_name(stem).to_lowercase(), &wanted)));
    }
    let (stem, shards) = match found[..] {
        [(stem, &shards)] => (stem, shards),
        [] if models.is_empty() => return Err(format!("its repository has no GGUF file: leave out `:{tag}`")),
        [] => return Err(format!("its repository has no GGUF file for `{tag}`: choose among {}", choices(files))),
        _ => {
            let names = Vec::from_iter(found.iter().map(|(stem, _)| **stem)).join(", ");
            return Err(format!("several files have `{tag}` in their names: put one of {names} after the colon"));
        }
    };
    let Some(count) = shards else { return Ok(vec![format!("{stem}.gguf")]) };
    let present =
        |name: String| if files.contains(&name) { Ok(name) } else { Err(format!("its repository lacks `{name}`")) };
    (1..=count).map(|index| present(format!("{stem}-{index:05}-of-{count:05}.gguf"))).collect()
}

/// The last word of each model's name, which by custom is its type.
pub(super) fn choices(files: &[String]) -> String {
    let mut words = Vec::from_iter(models(files).into_keys().filter_map(|stem| stem.rsplit(['-', '.', '/']).next()));
    words.sort_unstable();
    words.dedup();
    words.join(", ")
}

/// Each model's name, with its number of shards if it is only there in shards.
fn models(files: &[String]) -> BTreeMap<&str, Option<usize>> {
    let is_model =
        |name: &&String| is_plain_path(name) && !COMPANIONS.iter().any(|word| name.to_lowercase().contains(word));
    let mut models = BTreeMap::new();
    for (stem, shards) in files.iter().filter(is_model).filter_map(|name| split_name(name)) {
        let fewest = models.entry(stem).or_insert(shards);
        *fewest = shards.min(*fewest);
    }
    models
}

/// A GGUF file's name without its extension and any `-00001-of-00003`, and that count.
fn split_name(name: &str) -> Option<(&str, Option<usize>)> {
    let stem = name.strip_suffix(".gguf")?;
    let number = |digits: &str| digits.parse::<usize>().ok().filter(|&number| digits.len() == 5 && number > 0);
    Some(match stem.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", index, stem] if number(index).and(number(count)).is_some() => (stem, number(count)),
        _ => (stem, None),
    })
}

fn base_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// An underscore may come before a type, but after one it makes another: Q2_K_L is not Q2_K.
fn has_word(name: &str, word: &str) -> bool {
    name.match_indices(word).any(|(at, _)| {
        let (before, after) = (&name[..at], &name[at + word.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_'])) && (after.is_empty() || after.starts_with(['-', '.']))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_picks_one_model() {
        let files = [
            "README.md",
            "m-1.5B-Q2_K.gguf",
            "m-1.5B-Q2_K_L.gguf",
            "m-1.5B-BF16.gguf",
            "m-1.5B.f16.gguf",
            "mmproj-m-F16.gguf",
            "m_q4_0-imat.gguf",
            "m-Q5_K_M-00001-of-00002.gguf",
            "m-Q5_K_M-00002-of-00002.gguf",
            "m-Q5_K_M.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "m-Q6_K-00001-of-00002.gguf",
            "m-Q4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "../m-Q3_K_S.gguf",
        ];
        let owned = files.map(String::from);
        for (tag, chosen) in [
            ("q2_k", &[1][..]),
            ("Q2_K_L", &[2]),
            ("F16", &[4]),
            ("Q4_0", &[6]),
            ("Q5_K_M", &[9]),
            ("Q8_0", &[11, 10]),
            ("m-Q8_0-00002-of-00002.gguf", &[11, 10]),
            ("m-Q4_K_M", &[13]),
            ("UD-Q4_K_M", &[14]),
        ] {
            assert_eq!(choose(&owned, tag).unwrap(), Vec::from_iter(chosen.iter().map(|&index| files[index])), "{tag}");
        }
        for (tag, reason) in [
            ("Q4_K_M", "one of m-Q4_K_M, m-UD-Q4_K_M"),
            ("Q6_K", "lacks `m-Q6_K-00002-of-00002.gguf`"),
            ("Q3_K_S", "choose among BF16, Q2_K, Q2_K_L, Q4_K_M"),
        ] {
            assert!(choose(&owned, tag).unwrap_err().contains(reason), "{:?}", choose(&owned, tag));
        }
    }
}
