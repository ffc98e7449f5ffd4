//! Every example of settings that the project ships passes `snowshed check`, and the manual's links lead somewhere.

use std::{
    fs,
    path::{Path, PathBuf},
};

use regex::{Captures, Regex};

use crate::support::{Authority, snowshed};

struct Example {
    place: String,
    toml: String,
}

#[test]
fn deploy_configs_are_valid() {
    assert_valid(&deploy_configs());
}

#[test]
fn switched_off_settings_are_valid_when_switched_on() {
    let switched_off = Regex::new(r"(?m)^#(\w+ = )").unwrap();
    let mut examples = deploy_configs();
    examples.retain(|example| switched_off.is_match(&example.toml));
    for example in &mut examples {
        example.toml = switched_off.replace_all(&example.toml, "$1").into_owned();
    }
    assert_valid(&examples);
}

#[test]
fn toml_blocks_in_the_manual_are_valid() {
    let pages = ["README.md", "docs"].into_iter().flat_map(|name| files(&root().join(name), "md"));
    assert_valid(&pages.flat_map(|page| toml_blocks(&page)).collect::<Vec<_>>());
}

#[test]
fn links_between_pages_lead_to_a_heading() {
    let link = Regex::new(r"\]\(([\w./-]+\.md)?(?:#([^)]+))?\)").unwrap();
    let anchor = |heading: &str| {
        let kept = heading.chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
        kept.collect::<String>().trim().to_lowercase().replace(' ', "-")
    };
    let pages = ["README.md", "CHANGELOG.md", "proto-tests/README.md", "docs"];
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages.into_iter().flat_map(|name| files(&root().join(name), "md")) {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let target = found.get(1).map_or(page.clone(), |path| page.with_file_name(path.as_str()));
            let has_heading = |text: String| {
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                found.get(2).is_none_or(|wanted| headings.any(|heading| anchor(heading) == wanted.as_str()))
            };
            count += 1;
            if !fs::read_to_string(target).is_ok_and(has_heading) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
        }
    }
    assert!(count > 0 && broken.is_empty(), "{}", broken.join("\n"));
}

/// A misspelt variable would be ignored in silence.
#[test]
fn variables_in_deploy_files_exist() {
    let variable = Regex::new(r"SNOWSHED_[A-Z_]+").unwrap();
    let help = String::from_utf8(snowshed().arg("--help").output().unwrap().stdout).unwrap();
    let manifests =
        ["yaml", "tpl", "service"].into_iter().flat_map(|kind| files(&root().join("deploy"), kind));
    let text: String = manifests.map(|path| fs::read_to_string(path).unwrap()).collect();
    let names: Vec<_> = variable.find_iter(&text).map(|name| name.as_str()).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(variable.find_iter(&help).any(|known| known.as_str() == name), "{name}");
    }
}

#[test]
fn a_faulty_example_is_caught() {
    let toml = "[[rule]]\nmatch = 'cache:*'\nstael = '60s'".to_owned();
    let faults = faults(&[Example { place: "here".to_owned(), toml }]);
    assert!(matches!(&faults[..], [fault] if fault.contains("stael")), "{faults:?}");
}

#[track_caller]
fn assert_valid(examples: &[Example]) {
    assert!(!examples.is_empty(), "no examples were found");
    let faults = faults(examples);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Examples name files that exist only on the reader's machine, so real ones take their place.
fn faults(examples: &[Example]) -> Vec<String> {
    let (folder, authority) = (tempfile::tempdir().unwrap(), Authority::create());
    let (root, (cert, key)) = (authority.root(), authority.issue("localhost"));
    fs::write(folder.path().join("one-line"), "/a-secret-or-a-path\n").unwrap();
    let file_setting =
        Regex::new(r#"(?m)^\s*(\w+_(?:file|ca|cert|key)|urls|access_log)\s*=\s*["'].*$"#).unwrap();
    let stand_in = |setting: &Captures| {
        let path = match setting[1].rsplit('_').next() {
            Some("ca") => &root,
            Some("cert") => &cert,
            Some("key") => &key,
            _ => "one-line",
        };
        format!("{} = '{path}'", &setting[1])
    };
    let fault = |Example { place, toml }: &Example| {
        fs::write(folder.path().join("example.toml"), &*file_setting.replace_all(toml, stand_in)).unwrap();
        let run =
            snowshed().args(["check", "--config", "example.toml"]).current_dir(&folder).output().unwrap();
        (!run.status.success()).then(|| format!("{place}: {}", String::from_utf8_lossy(&run.stderr)))
    };
    examples.iter().filter_map(fault).collect()
}

fn deploy_configs() -> Vec<Example> {
    let example = |path: PathBuf| Example {
        place: path.display().to_string(),
        toml: fs::read_to_string(path).unwrap(),
    };
    files(&root().join("deploy"), "toml").into_iter().map(example).collect()
}

fn toml_blocks(page: &Path) -> Vec<Example> {
    let text = fs::read_to_string(page).unwrap();
    let example = |block: Captures| {
        let line = text[..block.get_match().start()].matches('\n').count() + 1;
        Example { place: format!("{}:{line}", page.display()), toml: block[1].to_owned() }
    };
    Regex::new(r"(?s)```toml[^\n]*\n(.*?)```").unwrap().captures_iter(&text).map(example).collect()
}

fn files(path: &Path, extension: &str) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path(), extension)).collect(),
        Err(_) if path.is_file() && path.extension() == Some(extension.as_ref()) => vec![path.to_owned()],
        Err(_) => Vec::new(),
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}
