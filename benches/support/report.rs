//! Markdown that reads well in a terminal and can be pasted into the docs.

use std::time::Duration;

const LINE_WIDTH: usize = 100;

pub struct Table {
    /// The first row is the header.
    rows: Vec<Vec<String>>,
    /// These come first and are aligned left. The rest hold figures.
    label_columns: usize,
}

impl Table {
    pub fn new(labels: &[&str], figures: &[&str]) -> Self {
        let header = labels.iter().chain(figures).map(|&title| title.to_owned()).collect();
        Self { rows: vec![header], label_columns: labels.len() }
    }

    pub fn row(&mut self, labels: &[&str], figures: impl IntoIterator<Item = String>) {
        let row: Vec<String> = labels.iter().map(|&label| label.to_owned()).chain(figures).collect();
        assert_eq!(row.len(), self.rows[0].len(), "a row has one cell for each column");
        self.rows.push(row);
    }

    pub fn print(&self) {
        let width_of = |column: usize| self.rows.iter().map(move |row| row[column].chars().count());
        let widths: Vec<usize> = (0..self.rows[0].len()).map(|i| width_of(i).fold(3, usize::max)).collect();
        let rule = widths.iter().enumerate().map(|(column, &width)| {
            "-".repeat(width - 1) + if column < self.label_columns { "-" } else { ":" }
        });
        println!();
        for row in [&self.rows[0], &rule.collect()].into_iter().chain(&self.rows[1..]) {
            let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
                if column < self.label_columns {
                    format!("{cell:<width$}")
                } else {
                    format!("{cell:>width$}")
                }
            });
            println!("| {} |", cells.collect::<Vec<_>>().join(" | "));
        }
    }
}

pub fn heading(title: &str) {
    println!("\n### {title}");
}

pub fn paragraph(text: &str) {
    let mut line = String::new();
    println!();
    for word in text.split_whitespace() {
        if line.chars().count() + word.chars().count() > LINE_WIDTH {
            println!("{}", line.trim_end());
            line.clear();
        }
        line.extend([word, " "]);
    }
    println!("{}", line.trim_end());
}

/// With thousands separators.
pub fn count(number: usize) -> String {
    indicatif::HumanCount(number as u64).to_string()
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.2}%", 100.0 * part / whole)
}

/// A dash if there was nothing to measure.
pub fn time(duration: Option<Duration>) -> String {
    match duration.map(|duration| duration.as_secs_f64()) {
        None => "-".to_owned(),
        Some(seconds @ 1.0..) => format!("{seconds:.1} s"),
        Some(seconds @ 0.01..) => format!("{:.0} ms", seconds * 1e3),
        Some(seconds) => format!("{:.1} ms", seconds * 1e3),
    }
}

/// The smallest value that at least `share` of the values do not exceed.
pub fn quantile<T: PartialOrd>(values: impl IntoIterator<Item = T>, share: f64) -> Option<T> {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort_by(|a, b| a.partial_cmp(b).expect("a measurement is a number"));
    let rank = (share * values.len() as f64).ceil() as usize;
    values.into_iter().nth(rank.saturating_sub(1))
}
