//! Checks the import rule of docs/architecture.md: a module uses only those before it, and no files import
//! each other in a circle. Also checks that the files which that page names exist.
//!
//! A name is followed through every `pub use` to the file that defines it, so a `mod.rs` that only
//! re-exports is never part of a circle. Unit tests may import anything.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    path::Path,
    sync::LazyLock,
};

use regex::Regex;

/// A module's or an item's path, such as `cache::plan`. The crate's root is `crate`.
type Name = String;
/// For each file, the files whose items it uses.
type Graph = BTreeMap<Name, BTreeSet<Name>>;

static IGNORED: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(?s)'\\?"'|"(\\.|[^"\\])*"|//[^\n]*|\n#\[cfg\(test\)\]\nmod tests \{.*"#));
static USE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?m)^\s*(pub(?:\(\w+\))? )?use ([^;]+);"));
static PATH: LazyLock<Regex> = LazyLock::new(|| pattern(r"\w+(::\w+)*"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

#[derive(Default)]
struct File {
    /// What each name that a `use` brings into the file stands for.
    imports: BTreeMap<String, Name>,
    /// The paths that the file's own code mentions.
    mentions: BTreeSet<Name>,
}

impl File {
    fn parse(source: &str) -> Self {
        let (code, mut file) = (IGNORED.replace_all(source, " "), Self::default());
        for statement in USE.captures_iter(&code) {
            for (alias, path) in flatten(&statement[2]) {
                // A trait is used without being named, so a private import counts as a mention.
                if statement.get(1).is_none() {
                    file.mentions.insert(alias.clone());
                }
                file.imports.insert(alias, path);
            }
        }
        file.mentions.extend(PATH.find_iter(&USE.replace_all(&code, "")).map(|path| path.as_str().into()));
        file
    }
}

/// Turns `a::{b, c as d}` into the names that it imports, each with its whole path.
fn flatten(tree: &str) -> Vec<(String, Name)> {
    let (mut prefixes, mut imports) = (vec![String::new()], Vec::new());
    for piece in format!("{tree},").split_inclusive(['{', '}', ',']) {
        let (text, delimiter) = piece.split_at(piece.len() - 1);
        let whole = format!("{}{}", prefixes.last().expect("balanced braces"), text.trim());
        if delimiter == "{" {
            prefixes.push(whole);
            continue;
        }
        if !text.trim().is_empty() {
            let (path, alias) = whole.split_once(" as ").unwrap_or((&whole, &whole));
            let [path, alias] = [path, alias].map(|it| it.trim_end_matches("::self"));
            imports.push((alias.rsplit("::").next().unwrap_or(alias).into(), path.into()));
        }
        if delimiter == "}" {
            prefixes.pop();
        }
    }
    imports
}

struct Crate(BTreeMap<Name, File>);

impl Crate {
    fn read(folder: &str) -> Self {
        let mut files = Self(BTreeMap::new());
        files.add_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), "crate");
        files
    }

    fn add_folder(&mut self, folder: &Path, module: &str) {
        for path in fs::read_dir(folder).expect("a folder").map(|entry| entry.expect("a file").path()) {
            let name = match path.file_stem().and_then(|stem| stem.to_str()).expect("a plain name") {
                "tests" => continue,
                "main" if folder.join("lib.rs").exists() => continue,
                "mod" | "lib" | "main" => module.to_owned(),
                stem => format!("{module}::{stem}"),
            };
            if path.is_dir() {
                self.add_folder(&path, &name);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.0.insert(name, File::parse(&fs::read_to_string(&path).expect("a source file")));
            }
        }
    }

    /// Follows a path from `module`, and returns the module in which it ends, and whether it names an item
    /// there. An item that is not in this crate gives `None`.
    fn resolve(&self, module: &str, path: &str) -> Option<(Name, bool)> {
        let mut current = module.to_owned();
        for (position, segment) in path.split("::").enumerate() {
            let (child, import) = (format!("{current}::{segment}"), self.0[&current].imports.get(segment));
            // `use regex::regex` must not be followed for ever.
            let import = import.filter(|path| path.split("::").next() != Some(segment));
            current = match (segment, import) {
                ("crate", _) => "crate".into(),
                ("self", _) => current,
                ("super", _) => current.rsplit_once("::")?.0.into(),
                _ if self.0.contains_key(&child) => child,
                (_, Some(import)) => match self.resolve(&current, import)? {
                    (module, false) => module,
                    item => return Some(item),
                },
                _ => return (position > 0).then_some((current, true)),
            };
        }
        Some((current, false))
    }

    fn graph(&self) -> Graph {
        let used_by = |(name, file): (&Name, &File)| {
            let targets = file.mentions.iter().filter_map(|path| self.resolve(name, path));
            let others = targets.filter(|(target, is_item)| *is_item && target != name);
            (name.clone(), others.map(|(target, _)| target).collect())
        };
        self.0.iter().map(used_by).collect()
    }
}

/// The shortest circle through each file that is on one.
fn circles(graph: &Graph) -> BTreeSet<String> {
    let shortest_circle = |start: &Name| {
        let (mut routes, mut seen) = (VecDeque::from([vec![start.as_str()]]), BTreeSet::new());
        while let Some(mut route) = routes.pop_front() {
            let next = &graph[*route.last()?];
            if next.contains(start) {
                // Every file on a circle then describes it in the same words.
                let first = (0..route.len()).min_by_key(|&index| route[index])?;
                route.rotate_left(first);
                return Some(route.join(" -> ").replace("crate::", ""));
            }
            routes.extend(next.iter().filter(|it| seen.insert(*it)).map(|it| [&route[..], &[it]].concat()));
        }
        None
    };
    graph.keys().filter_map(shortest_circle).collect()
}

#[test]
fn a_module_uses_only_those_before_it() {
    let declarations = include_str!("../src/lib.rs").lines();
    let order: Vec<&str> =
        declarations.filter_map(|it| it.strip_prefix("pub mod ")?.strip_suffix(';')).collect();
    let rank = |name: &str| order.iter().position(|&module| name.split("::").nth(1) == Some(module));
    let graph = Crate::read("src").graph();
    assert!(
        graph["crate::server"].iter().any(|used| rank(used) < rank("crate::server")),
        "no import was found"
    );
    for (file, used) in &graph {
        let later: Vec<_> = used.iter().filter(|it| rank(it) > rank(file)).collect();
        assert!(later.is_empty(), "{file} uses {later:?}, which src/lib.rs lists after it");
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let found: Vec<String> =
        ["src", "proto-tests/simulator"].iter().flat_map(|it| circles(&Crate::read(it).graph())).collect();
    assert!(found.is_empty(), "these files import each other in a circle:\n{}", found.join("\n"));
}

#[test]
fn every_path_in_the_map_of_the_code_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let exists = |path: &&str| {
        ["", "src", "src/protect/coordinator"].iter().any(|it| root.join(it).join(path).exists())
    };
    let paths = pattern(r"`([\w/]+(/|\.rs|\.lua|\.wire))`");
    let named = paths.captures_iter(include_str!("../docs/architecture.md"));
    let missing: Vec<_> = named.filter_map(|it| Some(it.get(1)?.as_str())).filter(|it| !exists(it)).collect();
    assert!(missing.is_empty(), "docs/architecture.md names {missing:?}");
}

#[test]
fn a_circle_is_found_through_a_re_export() {
    let sources = [
        ("crate", "mod a; mod b;\npub use b::{Second as Other};"),
        ("crate::a", "use crate::{Other};\npub struct First(Other);"),
        ("crate::b", "use super::a::{self};\npub struct Second(Box<a::First>);"),
    ];
    let files = Crate(sources.map(|(name, source)| (name.into(), File::parse(source))).into());
    assert_eq!(circles(&files.graph()), ["a -> b".to_owned()].into());
}
