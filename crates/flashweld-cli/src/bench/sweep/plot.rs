//! A sweep as SVG: for each model, a row of panels with the times and a row with the shares of the limit.

use std::ops::Range;

use super::series::{BASELINE_TYPE, Series};

/// A panel with its margins, the margins at its left and top, and the area inside them.
const PANEL: [f64; 2] = [330.0, 240.0];
const MARGIN: [f64; 2] = [50.0, 26.0];
const AREA: [f64; 2] = [264.0, 178.0];
const HEADER_HEIGHT: f64 = 76.0;
const LEGEND_COLUMNS: usize = 8;
const LEGEND_WIDTH: f64 = 78.0;
/// Okabe and Ito's colours, which colour-blind readers can tell apart. Further types repeat them with dashes.
const COLOURS: [&str; 6] = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"];
const DASHES: [&str; 3] = ["none", "5 2", "1.5 2"];
const GRID: &str = r##"stroke="#ddd""##;

type Line = Vec<(usize, f64)>;

struct Axis {
    /// In logarithms, if it is logarithmic.
    range: Range<f64>,
    logarithmic: bool,
    ticks: Vec<f64>,
}

impl Axis {
    /// An axis that covers the values, from and to a power of `base`.
    fn logarithmic(values: impl Iterator<Item = f64> + Clone, base: f64) -> Self {
        let (least, most) = (values.clone().fold(f64::MAX, f64::min), values.fold(f64::MIN_POSITIVE, f64::max));
        let first = (least.log2() / base.log2()).floor() as i32;
        let last = ((most.log2() / base.log2()).ceil() as i32).max(first + 1);
        let ticks = (first..=last).map(|power| base.powi(power)).collect();
        Self { range: base.powi(first).ln()..base.powi(last).ln(), logarithmic: true, ticks }
    }

    /// An axis from 0 to 100, or further if a limit was beaten.
    fn percent(values: impl Iterator<Item = f64>) -> Self {
        let step = 25.0 * (values.fold(100.0, f64::max) / 100.0).ceil();
        Self { range: 0.0..4.0 * step, logarithmic: false, ticks: (0..=4).map(|tick| f64::from(tick) * step).collect() }
    }

    fn fraction(&self, value: f64) -> f64 {
        let value = if self.logarithmic { value.ln() } else { value };
        (value - self.range.start) / (self.range.end - self.range.start)
    }
}

/// `all` is not empty, and is of one device.
pub fn svg(all: &[Series]) -> String {
    let (models, ops) = (distinct(all, |series| &series.model), distinct(all, |series| &series.op));
    let types = distinct(all, |series| &series.weight_type);
    let others: Vec<&str> = types.iter().copied().filter(|&name| name != BASELINE_TYPE).collect();
    let stroke = |name: &str| match others.iter().position(|&other| other == name) {
        None => r#"stroke="black" stroke-width="2""#.to_owned(),
        Some(index) => {
            let (colour, dashes) = (COLOURS[index % COLOURS.len()], DASHES[index / COLOURS.len() % DASHES.len()]);
            format!(r#"stroke="{colour}" stroke-width="1.2" stroke-dasharray="{dashes}""#)
        }
    };

    let Series { device, limit_gb_per_s, limit_tflop_per_s, .. } = &all[0];
    let title = format!("{device}; limits: {limit_gb_per_s:.0} GB/s, {limit_tflop_per_s} TFLOP/s");
    let mut body = text([12.0, 22.0], r#"font-size="14""#, &title);
    for (index, name) in types.iter().enumerate() {
        let x = 12.0 + (index % LEGEND_COLUMNS) as f64 * LEGEND_WIDTH;
        let y = 42.0 + (index / LEGEND_COLUMNS) as f64 * 18.0;
        body += &(polyline([[x, y], [x + 22.0, y]], &stroke(name)) + &text([x + 26.0, y + 4.0], "", name));
    }
    for (row, &model) in models.iter().enumerate() {
        for (column, &op) in ops.iter().enumerate() {
            let layer: Vec<&Series> = all.iter().filter(|series| series.layer() == (model, op)).collect();
            let Some(Series { rows, columns, .. }) = layer.first() else { continue };
            let lines = |line: fn(&Series) -> Line| -> Vec<(Line, String)> {
                layer.iter().map(|series| (line(series), stroke(&series.weight_type))).collect()
            };
            let corner = |row: usize| [column as f64 * PANEL[0], HEADER_HEIGHT + row as f64 * PANEL[1]];
            let times = lines(|series| series.us.clone());
            let title = format!("{model} {op}, {rows} × {columns}: µs");
            body += &panel(corner(2 * row), &title, &Axis::logarithmic(values(&times), 2.0), &times);
            let shares = lines(|series| series.shares().map(|(tokens, share)| (tokens, 100.0 * share)).collect());
            let title = format!("{model} {op}: % of the limit");
            body += &panel(corner(2 * row + 1), &title, &Axis::percent(values(&shares)), &shares);
        }
    }
    let (width, height) = (ops.len().max(2) as f64 * PANEL[0], HEADER_HEIGHT + 2.0 * models.len() as f64 * PANEL[1]);
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="10">
<rect width="{width}" height="{height}" fill="white"/>
{body}</svg>
"#
    )
}

fn panel([left, top]: [f64; 2], title: &str, vertical: &Axis, lines: &[(Line, String)]) -> String {
    let horizontal = Axis::logarithmic(lines.iter().flat_map(|line| &line.0).map(|point| point.0 as f64), 2.0);
    let (left, top) = (left + MARGIN[0], top + MARGIN[1]);
    let (right, bottom) = (left + AREA[0], top + AREA[1]);
    let x = |tokens: f64| left + AREA[0] * horizontal.fraction(tokens);
    let y = |value: f64| bottom - AREA[1] * vertical.fraction(value);

    let mut svg = text([left, top - 8.0], r#"font-size="12""#, title);
    svg += &text([left + AREA[0] / 2.0, bottom + 26.0], r#"text-anchor="middle""#, "tokens");
    for &tick in &horizontal.ticks {
        svg += &polyline([[x(tick), top], [x(tick), bottom]], GRID);
        svg += &text([x(tick), bottom + 13.0], r#"text-anchor="middle" font-size="8""#, &tick.to_string());
    }
    for &tick in &vertical.ticks {
        svg += &polyline([[left, y(tick)], [right, y(tick)]], GRID);
        svg += &text([left - 4.0, y(tick) + 3.0], r#"text-anchor="end""#, &tick.to_string());
    }
    for (line, stroke) in lines {
        svg += &polyline(line.iter().map(|&(tokens, value)| [x(tokens as f64), y(value)]), stroke);
    }
    svg
}

fn values(lines: &[(Line, String)]) -> impl Iterator<Item = f64> + Clone {
    lines.iter().flat_map(|line| &line.0).map(|point| point.1)
}

/// In the order of their first appearance.
fn distinct(all: &[Series], name: fn(&Series) -> &String) -> Vec<&str> {
    let mut names = Vec::new();
    for name in all.iter().map(|series| name(series).as_str()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

fn polyline(points: impl IntoIterator<Item = [f64; 2]>, stroke: &str) -> String {
    let points: Vec<String> = points.into_iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
    format!("<polyline fill=\"none\" {stroke} points=\"{}\"/>\n", points.join(" "))
}

fn text([x, y]: [f64; 2], attributes: &str, content: &str) -> String {
    // XML has no way to hold most control characters.
    let content =
        content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ");
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" {attributes}>{content}</text>\n")
}

#[cfg(test)]
mod tests {
    use super::{super::series::tests::series, *};

    #[test]
    fn a_line_spans_its_panel_and_names_stay_text() {
        let svg = svg(&[Series { device: "<b> & co".into(), ..series("Q4_0", 1, &[(1, 4.0), (4, 8.0), (16, 16.0)]) }]);
        assert!(svg.contains(r#"points="50.0,280.0 182.0,191.0 314.0,102.0""#), "{svg}");
        assert!(svg.contains("&lt;b&gt; &amp; co") && !svg.contains("<b>"), "{svg}");
    }
}
