//! Results as a bar each, which is their share of their limit.

use super::svg::{Axis, GRID, distinct, document, polyline, rectangle, text, text_width};

const MARGIN: f64 = 14.0;
const FONT_SIZE: f64 = 12.0;
const TITLE_SIZE: f64 = 15.0;
const LINE_HEIGHT: f64 = 20.0;
const BAR_HEIGHT: f64 = 13.0;
const AREA_WIDTH: f64 = 400.0;

pub struct Bar {
    pub label: String,
    pub percent: f64,
    /// The result and its limit, in their own unit.
    pub figures: String,
    /// What the limit is, and the colour of the bars that have it.
    pub limit: (String, &'static str),
}

pub fn svg(title: &str, device: &str, bars: &[Bar]) -> String {
    let limits = distinct(bars.iter().map(|bar| &bar.limit));
    let axis = Axis::percent(bars.iter().map(|bar| bar.percent));
    let figures: Vec<String> = bars.iter().map(|bar| format!("{:.1}%: {}", bar.percent, bar.figures)).collect();
    let left = 2.0 * MARGIN + widest(bars.iter().map(|bar| bar.label.as_str()));
    let (right, x) = (left + AREA_WIDTH + MARGIN, |percent| left + AREA_WIDTH * axis.fraction(percent));
    let baseline = |line: usize| MARGIN + (line as f64 + 0.7) * LINE_HEIGHT;
    let swatch =
        |line, left, width, colour| rectangle([left, baseline(line) - BAR_HEIGHT + 2.0], [width, BAR_HEIGHT], colour);

    let mut body = text([MARGIN, baseline(0)], &format!(r#"font-size="{TITLE_SIZE}""#), title);
    body += &text([MARGIN, baseline(1)], "", device);
    for (line, &(limit, colour)) in (2..).zip(&limits) {
        body += &(swatch(line, MARGIN, BAR_HEIGHT, *colour) + &text([MARGIN + LINE_HEIGHT, baseline(line)], "", limit));
    }

    let first = limits.len() + 4;
    let (top, bottom) = (baseline(first - 1) + 5.0, baseline(first + bars.len() - 1) + 7.0);
    for &tick in &axis.ticks {
        body += &polyline([[x(tick), top], [x(tick), bottom]], GRID);
        body += &text([x(tick), bottom + 15.0], r#"text-anchor="middle""#, &format!("{tick}%"));
    }
    for (line, (bar, figures)) in (first..).zip(bars.iter().zip(&figures)) {
        body += &text([left - 8.0, baseline(line)], r#"text-anchor="end""#, &bar.label);
        body += &(swatch(line, left, x(bar.percent) - left, bar.limit.1) + &text([right, baseline(line)], "", figures));
    }
    body += &polyline([[x(100.0), top], [x(100.0), bottom]], r#"stroke="black" stroke-dasharray="5 3""#);
    body += &text([x(100.0), top - 5.0], r#"text-anchor="middle""#, "limit");

    let header = (LINE_HEIGHT + widest(limits.iter().map(|limit| limit.0.as_str()).chain([device])))
        .max(text_width(title, TITLE_SIZE));
    let width = (right + widest(figures.iter().map(String::as_str))).max(MARGIN + header) + MARGIN;
    document([width.ceil(), (bottom + LINE_HEIGHT + MARGIN).ceil()], FONT_SIZE, &body)
}

fn widest<'a>(texts: impl Iterator<Item = &'a str>) -> f64 {
    texts.map(|text| text_width(text, FONT_SIZE)).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_as_long_as_its_share_even_past_the_limit() {
        let bar = |percent| Bar { label: "x".into(), percent, figures: String::new(), limit: (String::new(), "red") };
        for (percents, widths) in [([50.0, 100.0], [200.0, 400.0]), ([50.0, 150.0], [100.0, 300.0])] {
            let svg = svg("", "", &percents.map(bar));
            assert!(widths.iter().all(|width| svg.contains(&format!(r#"width="{width:.1}" height="13.0""#))), "{svg}");
        }
    }
}
