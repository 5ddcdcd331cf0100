//! A sweep as SVG: for each model, a row of panels with the times and a row with the shares of the limit.

use super::series::{BASELINE_TYPE, Series};
use crate::bench::plot::svg::{Axis, COLOURS, GRID, distinct, document, polyline, text, text_width};

/// A panel with its margins, the margins at its left and top, and the area inside them.
const PANEL: [f64; 2] = [330.0, 240.0];
const MARGIN: [f64; 2] = [50.0, 26.0];
const AREA: [f64; 2] = [264.0, 178.0];
const HEADER_HEIGHT: f64 = 76.0;
const LEGEND_COLUMNS: usize = 8;
const LEGEND_WIDTH: f64 = 78.0;
/// Types past the last colour repeat the colours with dashes.
const DASHES: [&str; 3] = ["none", "5 2", "1.5 2"];

type Line = Vec<(usize, f64)>;

/// `all` is not empty, and is of one device.
pub fn svg(all: &[Series]) -> String {
    let names = |name: fn(&Series) -> &str| distinct(all.iter().map(name));
    let [models, ops, types] =
        [names(|series| &series.model), names(|series| &series.op), names(|series| &series.weight_type)];
    let others: Vec<&str> = types.iter().copied().filter(|&name| name != BASELINE_TYPE).collect();
    let stroke = |name: &str| match others.iter().position(|&other| other == name) {
        None => r#"stroke="black" stroke-width="2""#.to_owned(),
        Some(index) => {
            let (colour, dashes) = (COLOURS[index % COLOURS.len()], DASHES[index / COLOURS.len() % DASHES.len()]);
            format!(r#"stroke="{colour}" stroke-width="1.2" stroke-dasharray="{dashes}""#)
        }
    };

    let Series { device, limit_gb_per_s, limit_tflop_per_s, .. } = &all[0];
    let title = format!("{device}; limits: {limit_gb_per_s:.0} GB/s measured, {limit_tflop_per_s:.2} TFLOP/s assumed");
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
    let width = (ops.len().max(2) as f64 * PANEL[0]).max(12.0 + text_width(&title, 14.0)).ceil();
    let height = HEADER_HEIGHT + 2.0 * models.len() as f64 * PANEL[1];
    document([width, height], 10.0, &body)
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
