//! Reads the TOML file and the files that hold secrets.

use std::{
    fs::File,
    io::{self, Read},
    ops::Range,
    path::Path,
    sync::Arc,
};

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    Secret,
    error::{ConfigError, Origin, Result},
    names::Section,
    table::{Entry, Table, Value},
};

const MAX_FILE_BYTES: u64 = 1 << 20;
const BOM: &[u8] = "\u{feff}".as_bytes();

pub(super) fn read_table(path: &Path) -> Result<Table> {
    let unreadable = |cause: String| {
        ConfigError::new(&Origin::Flag, Some("config"), format!("cannot read {}: {cause}", path.display()))
    };
    let bytes = read_bounded(path).map_err(|error| unreadable(error.to_string()))?;
    let lines = Lines { path: path.into(), ends: memchr::memchr_iter(b'\n', &bytes).collect() };
    let text = str::from_utf8(&bytes).map_err(|error| {
        ConfigError::new(&lines.origin(error.valid_up_to()), None, "not UTF-8 text; save the file as UTF-8")
    })?;
    // The parser's own report shows the line, which may hold a password.
    let root = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let problem = format!("not valid TOML: {}", error.message());
        ConfigError::new(&lines.origin(offset), setting_at(text, offset), problem)
    })?;
    Ok(lines.table(root.get_ref(), root.span()))
}

/// Reads the one line of the file that a setting names. Its spaces are kept, as they may be part of a
/// password.
pub(super) fn read_secret(entry: &Entry) -> Result<Secret> {
    // The error leaves out the path, in case the user typed the secret itself there.
    let bytes = read_bounded(&entry.path()?)
        .map_err(|error| entry.error(format!("cannot read the file: {error}")))?;
    let mut lines =
        bytes.split(|byte| matches!(byte, b'\r' | b'\n')).filter(|line| !line.trim_ascii().is_empty());
    match (lines.next(), lines.next()) {
        (Some(line), None) if !line.contains(&0) => Ok(Secret(line.to_vec())),
        _ => Err(entry.error("expected a file with exactly one line of UTF-8 text")),
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes.strip_prefix(BOM).unwrap_or(&bytes).to_vec())
}

/// The known setting that the line around `offset` starts with.
fn setting_at(text: &str, offset: usize) -> Option<&str> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    let name = text[start..].split(['=', ':', '\n']).next()?.trim();
    Section::ALL.iter().any(|section| section.has(name)).then_some(name)
}

struct Lines {
    path: Arc<Path>,
    ends: Vec<usize>,
}

impl Lines {
    fn origin(&self, offset: usize) -> Origin {
        Origin::Line(Arc::clone(&self.path), self.ends.partition_point(|end| *end < offset) + 1)
    }

    fn table(&self, parsed: &DeTable, span: Range<usize>) -> Table {
        let mut table = Table::new(self.origin(span.start));
        for (name, value) in parsed {
            table.set(name.get_ref(), self.origin(name.span().start), self.value(value));
        }
        table
    }

    // The parser limits nesting, and with it this recursion.
    fn value(&self, parsed: &Spanned<DeValue>) -> Value {
        match parsed.get_ref() {
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Integer(number) => Value::Bare(number.to_string()),
            DeValue::Float(number) => Value::Bare(number.to_string()),
            DeValue::Boolean(truth) => Value::Bare(truth.to_string()),
            DeValue::Datetime(date) => Value::Bare(date.to_string()),
            DeValue::Array(items) => Value::List(items.iter().map(|item| self.value(item)).collect()),
            DeValue::Table(table) => Value::Table(self.table(table, parsed.span())),
        }
    }
}
