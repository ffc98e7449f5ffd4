//! Draws origin load over time as an SVG, one panel for each scenario.

use crate::support::report::count;

/// Seconds since the start, and the level that holds from then on.
pub type Curve = Vec<(f64, usize)>;

pub struct Panel<'a> {
    pub title: &'a str,
    pub direct: Curve,
    pub snowshed: Curve,
}

// Mid-tones on no background, to be legible on both light and dark pages.
const INK: &str = "#768390";
const DIRECT: &str = "#d9622b";
const SNOWSHED: &str = "#2f81f7";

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
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{HEIGHT}' \
         viewBox='0 0 {width} {HEIGHT}' font-family='system-ui, sans-serif' font-size='13' fill='{INK}'>\n\
         <title>Database calls in flight over time, straight to Redis and through snowshed</title>\n\
         <text x='{PLOT_LEFT}' y='20' font-size='17' font-weight='600'>Database calls in flight</text>\n\
         {}</svg>\n",
        panels.collect::<String>(),
    )
}

fn draw_panel(Panel { title, direct, snowshed }: &Panel) -> String {
    let points = || direct.iter().chain(snowshed);
    let seconds = Axis::covering(points().map(|&(second, _)| second).fold(0.0, f64::max));
    let calls = Axis::covering(points().map(|&(_, level)| level as f64).fold(0.0, f64::max));

    let mut svg = format!("<text y='-50' font-size='14' font-weight='600'>{title}</text>\n");
    for (level, share) in calls.ticks() {
        let y = PLOT_HEIGHT * (1.0 - share);
        svg += &format!("<path d='M0 {y:.1}h{PLOT_WIDTH}' stroke='{INK}' opacity='0.3'/>\n");
        svg += &format!("<text x='-7' y='{y:.1}' dy='4' text-anchor='end'>{}</text>\n", count(level));
    }
    for (second, share) in seconds.ticks() {
        let x = PLOT_WIDTH as f64 * share;
        svg +=
            &format!("<text x='{x:.1}' y='{PLOT_HEIGHT}' dy='19' text-anchor='middle'>{second} s</text>\n");
    }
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

/// From zero, in at most five round steps.
struct Axis {
    step: usize,
    steps: usize,
}

impl Axis {
    fn covering(highest: f64) -> Self {
        let highest = (highest.ceil() as usize).max(1);
        let mut round_numbers = (0..).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_usize.pow(power)));
        let step = round_numbers.find(|step| 5 * step >= highest).expect("round numbers never run out");
        Self { step, steps: highest.div_ceil(step) }
    }

    fn end(&self) -> f64 {
        (self.step * self.steps) as f64
    }

    /// Each tick's value, and how far along the axis it is.
    fn ticks(&self) -> impl Iterator<Item = (usize, f64)> {
        (0..=self.steps).map(|tick| (tick * self.step, tick as f64 / self.steps as f64))
    }
}
