//! The highest load that each application survives, as bars, with one panel for each size of site.

use super::INK;

pub struct Panel {
    pub instances: usize,
    /// Every panel has the same applications, in the same order.
    pub bars: Vec<Bar>,
}

pub struct Bar {
    pub title: &'static str,
    pub detail: &'static str,
    pub colour: &'static str,
    pub load: usize,
    /// The load in words, which may say that it is only a bound.
    pub label: String,
}

const MARGIN: usize = 12;
const NAMES_WIDTH: usize = 230;
const PANEL_WIDTH: usize = 320;
/// The rest of the panel's width is left for the bar's label.
const LONGEST_BAR: usize = 205;
const TOP: usize = 100;
const ROW_HEIGHT: usize = 48;
const BAR_HEIGHT: usize = 30;

pub fn draw(caption: &str, panels: &[Panel]) -> String {
    let mut body = format!(
        "<text x='{MARGIN}' y='24' font-size='20' font-weight='600'>The cache is flushed. How much traffic \
         does the site survive?</text>\n<text x='{MARGIN}' y='48' font-size='14'>{caption}</text>\n"
    );
    let rows = &panels[0].bars;
    for (Bar { title, detail, colour, .. }, y) in rows.iter().zip((TOP..).step_by(ROW_HEIGHT)) {
        body += &format!(
            "<text x='{MARGIN}' y='{y}' dy='12' font-size='15' font-weight='600' fill='{colour}'>{title}</text>\n\
             <text x='{MARGIN}' y='{y}' dy='29' font-size='12'>{detail}</text>\n"
        );
    }
    // The panels share one scale, so that the sizes can be compared.
    let highest = panels.iter().flat_map(|panel| &panel.bars).map(|bar| bar.load).fold(1, usize::max);
    for (panel, left) in panels.iter().zip((NAMES_WIDTH..).step_by(PANEL_WIDTH)) {
        body += &format!("<g transform='translate({left} {TOP})'>\n{}</g>\n", draw_panel(panel, highest));
    }
    // The caption needs the width of two panels.
    let width = NAMES_WIDTH + PANEL_WIDTH * panels.len().max(2);
    let results: Vec<String> = panels.iter().map(in_words).collect();
    super::document(width, TOP + ROW_HEIGHT * rows.len(), &format!("{caption}. {}", results.join(" ")), &body)
}

fn draw_panel(Panel { instances, bars }: &Panel, highest: usize) -> String {
    let mut svg = format!(
        "<text y='-16' font-size='15' font-weight='600'>{instances} instances</text>\n\
         <path d='M0 -6v{}' stroke='{INK}' opacity='0.5'/>\n",
        ROW_HEIGHT * bars.len() - 6,
    );
    for (Bar { colour, load, label, .. }, y) in bars.iter().zip((0..).step_by(ROW_HEIGHT)) {
        let length = LONGEST_BAR * load / highest;
        svg += &format!(
            "<rect y='{y}' width='{length}' height='{BAR_HEIGHT}' fill='{colour}'/>\n\
             <text x='{length}' y='{y}' dx='8' dy='20' font-size='15' font-weight='600' fill='{colour}'>{label}</text>\n"
        );
    }
    svg
}

/// Says what a panel shows, for a reader who cannot see it.
fn in_words(Panel { instances, bars }: &Panel) -> String {
    let loads: Vec<String> = bars.iter().map(|bar| format!("{}, {}", bar.title, bar.label)).collect();
    format!("With {instances} instances: {}.", loads.join("; "))
}
