//! What a sweep prints.

use std::io::{self, Write};

use serde_json::json;

use super::series::{BASELINE_TYPE, LEAST_RELATIVE_SHARE, MOST_SLOWDOWN, RelativeShare, Series, Step};

/// A series of more counts than this prints only the powers of two, and those past [`DENSE_TOKENS`].
const SHOWN_COUNTS: usize = 12;
const DENSE_TOKENS: usize = 64;
/// The series that are listed for each condition.
const LISTED: usize = 20;

pub fn series(series: &Series, json: bool) -> io::Result<()> {
    if json {
        return writeln!(io::stdout(), "{}", json!(series));
    }
    let is_shown = |tokens: usize| series.us.len() <= SHOWN_COUNTS || tokens.is_power_of_two() || tokens > DENSE_TOKENS;
    let cells = series.us.iter().filter(|cell| is_shown(cell.0)).map(|(tokens, us)| format!("  {tokens}: {us:.1}"));
    writeln!(io::stdout(), "{:<24} µs at{}", series.name(), cells.collect::<String>())
}

pub fn conditions(all: &[Series], json: bool) -> io::Result<()> {
    let steps: Vec<Vec<Step>> = all.iter().map(Series::steps).collect();
    let shares: Vec<Vec<RelativeShare>> = all.iter().map(|series| series.relative_shares(all)).collect();
    if json {
        let (steps, shares) = (steps.iter().flatten(), shares.iter().flatten());
        let line = json!({
            "steps_compared": steps.clone().count(), "shares_compared": shares.clone().count(),
            "slower_than_larger": Vec::from_iter(steps.filter(|step| step.misses())),
            "under_baseline_share": Vec::from_iter(shares.filter(|share| share.misses())),
        });
        return writeln!(io::stdout(), "{line}");
    }
    let title = format!("No token count is over {:.0}% slower than a larger one", 100.0 * (MOST_SLOWDOWN - 1.0));
    condition(&title, &steps, Step::misses, |step| {
        let Step { series, tokens, larger, slowdown } = step;
        (*slowdown, format!("{series}: n={tokens} takes {slowdown:.3}× the time of n={larger}"))
    })?;
    let title = format!("No type gets under {}% of {BASELINE_TYPE}'s share of its limit", 100.0 * LEAST_RELATIVE_SHARE);
    condition(&title, &shares, RelativeShare::misses, |share| {
        let RelativeShare { series, tokens, relative_share } = share;
        (-relative_share, format!("{series}: n={tokens} gets {:.1}%", 100.0 * relative_share))
    })
}

/// Lists the worst cell of each series that misses, or else the closest call. `describe` says how bad a cell is.
fn condition<T>(
    title: &str,
    series: &[Vec<T>],
    misses: fn(&T) -> bool,
    describe: impl Fn(&T) -> (f64, String),
) -> io::Result<()> {
    let mut out = io::stdout().lock();
    let worst_of = |cells: &Vec<T>| {
        let (badness, text) = cells.iter().map(&describe).max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((badness, text, cells.iter().filter(|cell| misses(cell)).count()))
    };
    let mut worst: Vec<_> = series.iter().filter_map(worst_of).collect();
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (cells, missed) = (series.iter().flatten().count(), worst.iter().map(|series| series.2).sum::<usize>());
    match worst.first() {
        None => return writeln!(out, "{title}: the selection has nothing to compare"),
        Some((_, text, 0)) => return writeln!(out, "{title}: holds in all {cells} cells. The closest is {text}"),
        Some(_) => worst.retain(|series| series.2 > 0),
    }
    writeln!(out, "{title}: MISSED in {missed} of {cells} cells, in {} series. The worst:", worst.len())?;
    worst.iter().take(LISTED).try_for_each(|(_, text, count)| writeln!(out, "  {text} (cells that miss: {count})"))
}
