//! Failed reads after a flush: at each load, and second by second at one of them.

use super::{Axis, DIRECT, INK, Plot, SNOWSHED};
use crate::support::report::count;

/// One flush, on one route. Failures are shares of the reads.
pub struct Run {
    pub load: usize,
    pub failed: f64,
    pub recovered: bool,
    /// By the seconds since the flush.
    pub failed_by_second: Vec<(isize, f64)>,
}

const ROUTES: [(&str, &str); 2] = [("Plain Redis", DIRECT), ("Through snowshed", SNOWSHED)];
const PLOT: Plot = Plot { width: 350.0, height: 190.0 };
const LEFT: usize = 52;
const SECOND_LEFT: usize = 490;
const TOP: usize = 130;

/// Each route's runs, at the same rising loads.
pub fn draw(runs: &[Vec<Run>; 2]) -> String {
    let verdicts = [0, 1].map(|route| format!("{}: {}", ROUTES[route].0, verdict(&runs[route])));
    let mut body = format!(
        "<text x='{LEFT}' y='22' font-size='19' font-weight='600'>The cache is flushed. Does PostgreSQL \
         recover?</text>\n"
    );
    for ((verdict, (_, colour)), y) in verdicts.iter().zip(ROUTES).zip([50, 72]) {
        body += &format!(
            "<text x='{LEFT}' y='{y}' font-size='15' font-weight='600' fill='{colour}'>{verdict}</text>\n"
        );
    }
    // The hardest flush that snowshed comes through.
    let shown = recoveries(&runs[1]).saturating_sub(1);
    let panels = [(LEFT, over_time([&runs[0][shown], &runs[1][shown]])), (SECOND_LEFT, by_load(runs))];
    for (left, panel) in panels {
        body += &format!("<g transform='translate({left} {TOP})'>\n{panel}</g>\n");
    }
    super::document(870, 370, &format!("Failed reads after a cache flush. {}.", verdicts.join(". ")), &body)
}

/// How many loads it recovers from before the first that it does not.
fn recoveries(runs: &[Run]) -> usize {
    runs.iter().take_while(|run| run.recovered).count()
}

fn verdict(runs: &[Run]) -> String {
    match recoveries(runs) {
        0 => format!("it does not at {} reads a second", count(runs[0].load)),
        n if n == runs.len() => {
            format!("it does at {} reads a second, the most tried", count(runs[n - 1].load))
        }
        n => format!("it does up to {} reads a second", count(runs[n - 1].load)),
    }
}

fn over_time(runs: [&Run; 2]) -> String {
    let seconds = &runs[0].failed_by_second;
    let (first, length) = (seconds[0].0, seconds.len() as f64);
    let along = |second: isize| (second - first) as f64 / length;
    let title = format!("Reads that fail, at {} a second", count(runs[0].load));
    let mut svg = frame(&title, "seconds since the flush");
    for second in (0..=first + seconds.len() as isize).step_by(5) {
        svg += &PLOT.x_tick(along(second), &second.to_string());
    }
    let (flush, Plot { width, height }) = (PLOT.width * along(0), PLOT);
    svg += &format!("<path d='M{flush:.1} 0v{height}' stroke='{INK}' stroke-dasharray='3 3'/>\n");
    for (run, (_, colour)) in runs.into_iter().zip(ROUTES) {
        let steps = run.failed_by_second.iter().flat_map(|&(at, failed)| [(at, failed), (at + 1, failed)]);
        let points = points(steps.map(|(second, failed)| (along(second), failed)));
        svg += &format!(
            "<polygon points='0,{height} {points} {width},{height}' fill='{colour}' opacity='0.2'/>\n"
        );
        svg += &line(&points, colour);
    }
    svg
}

fn by_load(runs: &[Vec<Run>; 2]) -> String {
    let loads = Axis::covering(runs[0].iter().map(|run| run.load as f64).fold(0.0, f64::max));
    let mut svg =
        frame("Reads that fail after the flush, by load", "reads a second (● recovers, × does not)");
    for (load, share) in loads.ticks() {
        svg += &PLOT.x_tick(share, &count(load));
    }
    let shares = |run: &Run| (run.load as f64 / loads.end(), run.failed);
    for (runs, (_, colour)) in runs.iter().zip(ROUTES) {
        svg += &line(&points(runs.iter().map(shares)), colour);
        for run in runs {
            let (x, y) = position(shares(run));
            svg += &if run.recovered {
                format!("<circle cx='{x:.1}' cy='{y:.1}' r='4.5' fill='{colour}'/>\n")
            } else {
                format!(
                    "<path d='M{x:.1} {y:.1}m-5-5l10 10m0-10l-10 10' stroke='{colour}' stroke-width='2.5'/>\n"
                )
            };
        }
    }
    svg
}

fn frame(title: &str, x_label: &str) -> String {
    let grid =
        [0, 25, 50, 75, 100].map(|percent| PLOT.y_tick(f64::from(percent) / 100.0, &format!("{percent}%")));
    format!(
        "<text y='-18' font-size='14' font-weight='600'>{title}</text>\n{}\
         <text x='{}' y='{}' dy='40' text-anchor='middle'>{x_label}</text>\n",
        grid.concat(),
        PLOT.width / 2.0,
        PLOT.height,
    )
}

fn position((along, up): (f64, f64)) -> (f64, f64) {
    (PLOT.width * along, PLOT.height * (1.0 - up))
}

fn points(shares: impl Iterator<Item = (f64, f64)>) -> String {
    shares.map(position).map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ")
}

fn line(points: &str, colour: &str) -> String {
    format!(
        "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2.5' stroke-linejoin='round'/>\n"
    )
}
