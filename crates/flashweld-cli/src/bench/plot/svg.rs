//! What every plot is drawn with.

use std::ops::Range;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [&str; 6] = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"];
pub const GRID: &str = r##"stroke="#ddd""##;
/// The width of a letter of a wide sans-serif font, in font sizes. Letters outside ASCII may be square.
const LETTER_WIDTH: f64 = 0.6;

pub struct Axis {
    /// In logarithms, if it is logarithmic.
    range: Range<f64>,
    logarithmic: bool,
    pub ticks: Vec<f64>,
}

impl Axis {
    /// An axis that covers the values, from and to a power of `base`.
    pub fn logarithmic(values: impl Iterator<Item = f64> + Clone, base: f64) -> Self {
        let (least, most) = (values.clone().fold(f64::MAX, f64::min), values.fold(f64::MIN_POSITIVE, f64::max));
        let first = (least.log2() / base.log2()).floor() as i32;
        let last = ((most.log2() / base.log2()).ceil() as i32).max(first + 1);
        let ticks = (first..=last).map(|power| base.powi(power)).collect();
        Self { range: base.powi(first).ln()..base.powi(last).ln(), logarithmic: true, ticks }
    }

    /// An axis from 0 to 100, or further if a limit was beaten.
    pub fn percent(values: impl Iterator<Item = f64>) -> Self {
        let step = 25.0 * (values.fold(100.0, f64::max) / 100.0).ceil();
        Self { range: 0.0..4.0 * step, logarithmic: false, ticks: (0..=4).map(|tick| f64::from(tick) * step).collect() }
    }

    pub fn fraction(&self, value: f64) -> f64 {
        let value = if self.logarithmic { value.ln() } else { value };
        (value - self.range.start) / (self.range.end - self.range.start)
    }
}

pub fn document([width, height]: [f64; 2], font_size: f64, body: &str) -> String {
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="{font_size}">
<rect width="{width}" height="{height}" fill="white"/>
{body}</svg>
"#
    )
}

pub fn polyline(points: impl IntoIterator<Item = [f64; 2]>, stroke: &str) -> String {
    let points: Vec<String> = points.into_iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
    format!("<polyline fill=\"none\" {stroke} points=\"{}\"/>\n", points.join(" "))
}

pub fn rectangle([x, y]: [f64; 2], [width, height]: [f64; 2], colour: &str) -> String {
    format!("<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" fill=\"{colour}\"/>\n")
}

/// `content` may be anything, and stays text.
pub fn text([x, y]: [f64; 2], attributes: &str, content: &str) -> String {
    let is_outside_xml = |letter: char| letter.is_control() || matches!(letter, '\u{FFFE}' | '\u{FFFF}');
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(is_outside_xml, " ");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{content}</text>\n")
}

/// The room to leave for a text, since the viewer chooses the font.
pub fn text_width(content: &str, font_size: f64) -> f64 {
    content.chars().map(|letter| if letter.is_ascii() { LETTER_WIDTH } else { 1.0 }).sum::<f64>() * font_size
}

/// In the order of their first appearance.
pub fn distinct<T: PartialEq>(all: impl Iterator<Item = T>) -> Vec<T> {
    let mut names = Vec::new();
    for name in all {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}
