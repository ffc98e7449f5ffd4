//! Draws origin load over time as an SVG, one panel for each scenario.

use super::{Axis, DIRECT, Plot, SNOWSHED};
use crate::support::report::count;

/// Seconds since the start, and the level that holds from then on.
pub type Curve = Vec<(f64, usize)>;

pub struct Panel<'a> {
    pub title: &'a str,
    pub direct: Curve,
    pub snowshed: Curve,
}

const PANEL_WIDTH: usize = 290;
const HEIGHT: usize = 300;
const PLOT_LEFT: usize = 48;
const PLOT_TOP: usize = 102;
const PLOT_WIDTH: usize = 220;
const PLOT_HEIGHT: f64 = 170.0;

pub fn draw(panels: &[Panel]) -> String {
    let width = PANEL_WIDTH * panels.len();
    let panels = panels.iter().enumerate().map(|(index, panel)| {
        let left = index * PANEL_WIDTH + PLOT_LEFT;
        format!("<g transform='translate({left} {PLOT_TOP})'>\n{}</g>\n", draw_panel(panel))
    });
    let body = format!(
        "<text x='{PLOT_LEFT}' y='20' font-size='17' font-weight='600'>Database calls in flight</text>\n{}",
        panels.collect::<String>(),
    );
    super::document(
        width,
        HEIGHT,
        "Database calls in flight over time, straight to Redis and through snowshed",
        &body,
    )
}

fn draw_panel(Panel { title, direct, snowshed }: &Panel) -> String {
    let points = || direct.iter().chain(snowshed);
    let seconds = Axis::covering(points().map(|&(second, _)| second).fold(0.0, f64::max));
    let calls = Axis::covering(points().map(|&(_, level)| level as f64).fold(0.0, f64::max));

    let mut svg = format!("<text y='-50' font-size='14' font-weight='600'>{title}</text>\n");
    let plot = Plot { width: PLOT_WIDTH as f64, height: PLOT_HEIGHT };
    svg.extend(calls.ticks().map(|(level, share)| plot.y_tick(share, &count(level))));
    svg.extend(seconds.ticks().map(|(second, share)| plot.x_tick(share, &format!("{second} s"))));
    let series = [("straight to Redis", direct, DIRECT, -31), ("through snowshed", snowshed, SNOWSHED, -14)];
    for (name, curve, colour, label_y) in series {
        let columns = peak_by_column(curve, seconds.end());
        let peak = count(columns.iter().copied().max().unwrap_or(0));
        let points = columns
            .iter()
            .enumerate()
            .map(|(x, &level)| format!(" {x},{:.1}", PLOT_HEIGHT * (1.0 - level as f64 / calls.end())));
        svg += &format!(
            "<text y='{label_y}' fill='{colour}'>{name}: peak {peak}</text>\n\
             <polyline points='0,{PLOT_HEIGHT}{} {PLOT_WIDTH},{PLOT_HEIGHT}' fill='{colour}' \
             fill-opacity='0.2' stroke='{colour}' stroke-width='2' stroke-linejoin='round'/>\n",
            points.collect::<String>(),
        );
    }
    svg
}

/// The highest level within each column of pixels, so that no spike is lost.
fn peak_by_column(curve: &Curve, seconds: f64) -> Vec<usize> {
    let (mut changes, mut level) = (curve.iter().peekable(), 0);
    let columns = (1..=PLOT_WIDTH).map(|column| {
        let until = seconds * column as f64 / PLOT_WIDTH as f64;
        let mut peak = level;
        while let Some(&(_, next)) = changes.next_if(|&&(second, _)| second <= until) {
            level = next;
            peak = peak.max(level);
        }
        peak
    });
    columns.collect()
}
