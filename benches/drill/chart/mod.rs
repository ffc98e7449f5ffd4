//! The drill's pictures, as SVG.

pub mod collapse;
pub mod stampedes;

use std::{fs, path::Path};

use crate::support::report;

// Mid-tones on no background, to be legible on both light and dark pages.
pub const INK: &str = "#768390";
pub const DIRECT: &str = "#d9622b";
pub const SNOWSHED: &str = "#2f81f7";

/// A relative `path` starts at the repository's root.
pub fn save(path: &Path, svg: &str) {
    fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join(path), svg).expect("the chart can be saved");
    report::paragraph(&format!("The picture is {}.", path.display()));
}

fn document(width: usize, height: usize, description: &str, body: &str) -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-family='system-ui, sans-serif' font-size='13' fill='{INK}'>\n\
         <title>{description}</title>\n{body}</svg>\n"
    )
}

/// A plot's size. Its origin is the top left corner.
struct Plot {
    width: f64,
    height: f64,
}

impl Plot {
    /// A grid line, `share` of the way up.
    fn y_tick(&self, share: f64, label: &str) -> String {
        let (y, width) = (self.height * (1.0 - share), self.width);
        format!(
            "<path d='M0 {y:.1}h{width}' stroke='{INK}' opacity='0.3'/>\n\
             <text x='-7' y='{y:.1}' dy='4' text-anchor='end'>{label}</text>\n"
        )
    }

    fn x_tick(&self, share: f64, label: &str) -> String {
        let (x, y) = (self.width * share, self.height);
        format!("<text x='{x:.1}' y='{y}' dy='19' text-anchor='middle'>{label}</text>\n")
    }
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
