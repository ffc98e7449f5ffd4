//! Reads a list with one id per line, as psql, mysql and spreadsheets write them.
//!
//! An extra id costs a filter nothing, while a missing one hides a real row. So headings and borders
//! go into the filter with the rest; they are only told apart so that a list with no id is seen to be empty.

use std::borrow::Cow;

const SEPARATORS: [char; 3] = [',', ';', '\t'];

pub struct IdList {
    text: String,
    /// The number of ids, not counting headings and borders.
    pub count: usize,
}

impl IdList {
    pub fn parse(bytes: Vec<u8>) -> Result<Self, String> {
        let text = decode(bytes)?;
        let (mut count, mut with_columns, mut first_with_columns) = (0, 0, None);
        for line in lines(&text).skip(heading_lines(&text)).filter(|line| !is_decoration(line)) {
            let cell = cell(line);
            let id = unquoted(cell);
            if let Some(problem) = other_format(cell) {
                return Err(format!("line {} {problem}", line_number(&text, line)));
            } else if is_rounded(id.unwrap_or(cell)) {
                return Err(format!("a spreadsheet has rounded an id to {cell}; format the column as text"));
            } else if id.is_none() && has_columns(cell) {
                with_columns += 1;
                first_with_columns.get_or_insert(line);
            }
            count += usize::from(!id.unwrap_or(cell).is_empty());
        }
        match first_with_columns {
            _ if count == 0 => Err("there are no ids, and an empty filter would refuse every row".into()),
            Some(line) if with_columns > count / 2 => Err(format!(
                "line {} has several columns, as most do; export one id per line, in quotes if it has a comma \
                 or a space",
                line_number(&text, line)
            )),
            _ => Ok(Self { text, count }),
        }
    }

    /// Passes on every id. Where a line can be read in two ways, both readings are passed on.
    pub fn for_each(&self, mut take: impl FnMut(&str)) {
        for cell in lines(&self.text).map(cell) {
            if is_digits(cell) {
                take(cell);
                continue;
            }
            let inner = unquoted(cell);
            let id = inner.map_or(cell.into(), |inner| unescaped(inner, &cell[..1]));
            take(&id);
            if id.trim() != id {
                take(id.trim());
            }
            if inner.is_none() {
                columns(cell).filter(|column| *column != cell).for_each(&mut take);
            }
            if let Some(number) = bare_number(id.trim()) {
                take(&number);
            }
        }
    }
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let text: Result<String, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
        text.ok().filter(|_| odd.is_empty()).ok_or("it starts as UTF-16, but does not go on so")
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            format!(
                "line {} is not UTF-8; save the ids as UTF-8 text",
                memchr::memchr_iter(b'\n', before).count() + 1
            )
        })?,
    };
    if text.contains('\0') { Err("it has NUL bytes; save the ids as UTF-8 text".into()) } else { Ok(text) }
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    let is_padding = |letter: char| letter.is_whitespace() || letter == '\u{feff}';
    text.split(['\n', '\r']).map(move |line| line.trim_matches(is_padding)).filter(|line| !line.is_empty())
}

/// Returns the number of `line`, which must be a slice of `text`.
fn line_number(text: &str, line: &str) -> usize {
    let before = &text[..line.as_ptr().addr() - text.as_ptr().addr()];
    1 + before.matches('\n').count().max(before.matches('\r').count())
}

/// Says if the line is in a format that escapes its text, so that an id cannot be picked out of it.
fn other_format(cell: &str) -> Option<&'static str> {
    let is_json = cell == "{" || cell.starts_with(['{', '[', '"']) && cell.contains("\":");
    if is_json && unquoted(cell).is_none() {
        Some("is JSON; export one id per line, as with `jq -r .id`")
    } else if cell.starts_with("<?xml") {
        Some("is XML; export one id per line")
    } else if cell.split_once(") ").is_some_and(|(place, _)| is_digits(place)) {
        Some("is numbered, as redis-cli does it; export one id per line, as with `redis-cli --raw`")
    } else {
        None
    }
}

/// A name may have spaces in it, but a number beside other words is more likely a column.
/// psql and mysql can also print records vertically, as `id: 7` under a numbered rule.
fn has_columns(cell: &str) -> bool {
    let has_number = || cell.split_whitespace().any(is_digits);
    let is_vertical =
        || cell.starts_with(['*', '-']) && cell.ends_with(['*', '-', ']']) || cell.contains(": ");
    cell.contains(SEPARATORS)
        || cell.contains(" | ")
        || cell.contains(char::is_whitespace) && has_number() && !is_vertical()
}

/// Counts the lines of the heading. psql underlines a column's name and mysql boxes it. In CSV, only the name
/// itself gives it away.
fn heading_lines(text: &str) -> usize {
    let mut lines = lines(text);
    match [lines.next(), lines.next(), lines.next()].map(Option::unwrap_or_default) {
        [above, _, below] if is_border(above) && is_border(below) => 3,
        [_, below, _] if is_border(below) => 2,
        [first, ..] => {
            let name = unquoted(cell(first)).unwrap_or(cell(first)).to_lowercase();
            usize::from(["id", "uuid", "slug"].contains(&name.rsplit(['_', ' ']).next().unwrap_or_default()))
        }
    }
}

fn is_border(line: &str) -> bool {
    line.len() > 2 && line.chars().all(|letter| matches!(letter, '-' | '+' | '\u{2500}'..='\u{257f}'))
}

fn is_decoration(line: &str) -> bool {
    let is_psql_footer = line.starts_with('(') && (line.ends_with(" rows)") || line.ends_with(" row)"));
    let is_mysql_footer =
        line.ends_with(" sec)") && (line.contains(" in set") || line.starts_with("Empty set"));
    is_border(line) || is_psql_footer || is_mysql_footer
}

/// The line without a table's frame, or the empty columns that a spreadsheet adds.
fn cell(line: &str) -> &str {
    let framed = line.strip_prefix(['|', '│']).and_then(|rest| rest.strip_suffix(['|', '│']));
    framed.unwrap_or(line).trim_matches(SEPARATORS).trim()
}

/// Returns every part of a line that could be the id. It may be one column among others, as from `psql -A` or
/// mysql's `\G`, or be wrapped in brackets or tags. A spreadsheet keeps a number as text with `'7` or `="7"`.
fn columns(cell: &str) -> impl Iterator<Item = &str> {
    let columns = cell.split(|letter| letter == '|' || SEPARATORS.contains(&letter));
    let is_mark = |letter: char| letter.is_whitespace() || "()[]{}<>=".contains(letter);
    let columns = columns.flat_map(|column| column.split(": ")).flat_map(move |column| {
        std::iter::once(column).chain(column.split(is_mark).filter(move |word| *word != column))
    });
    let bare = columns.map(|column| column.trim().trim_matches(['"', '\'']));
    bare.filter(|column| !column.is_empty())
}

fn unquoted(cell: &str) -> Option<&str> {
    let quote = cell.chars().next().filter(|letter| matches!(letter, '"' | '\''))?;
    // A quote that is not doubled ends one column of several.
    cell[1..].strip_suffix(quote).filter(|inner| inner.split(quote).skip(1).step_by(2).all(str::is_empty))
}

fn unescaped<'a>(inner: &'a str, quote: &str) -> Cow<'a, str> {
    if inner.contains(quote) { inner.replace(&quote.repeat(2), quote).into() } else { inner.into() }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether the id looks like `1.23457E+11`.
fn is_rounded(id: &str) -> bool {
    id.split_once('+').is_some_and(|(start, exponent)| {
        let digits = start.strip_suffix(['E', 'e']).unwrap_or_default();
        is_digits(exponent) && digits.split(['.', ',']).all(is_digits)
    })
}

/// Returns `1234` for `1,234` or `1234.0`.
fn bare_number(id: &str) -> Option<String> {
    let whole = id.trim_end_matches('0').strip_suffix('.').unwrap_or(id);
    (!is_digits(id) && whole.split(',').all(is_digits)).then(|| whole.replace(',', ""))
}

#[cfg(test)]
mod tests;
