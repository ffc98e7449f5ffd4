use std::time::Duration;

use proptest::{prelude::*, sample::select};

use super::{super::names::Section, *};

const EVERYTHING: &str = include_str!("everything.toml");

#[test]
fn defaults_protect_nothing_and_open_no_admin_port() {
    let settings = load(&Flags::default()).unwrap();
    assert_eq!(settings.listen, tcp("127.0.0.1", 6380));
    assert_eq!(settings.upstream.topology, Topology::Single(tcp("127.0.0.1", 6379)));
    assert!(settings.rules.is_empty() && settings.admin.is_none() && settings.protected_mode);
    assert_eq!((settings.max_clients, settings.local_memory), (10_000, 32 << 20));
    assert_eq!(
        (settings.drain, settings.outage_timeout),
        (Duration::from_secs(5), Duration::from_millis(250))
    );
}

#[test]
fn description_gives_back_every_setting_but_the_secrets() {
    assert_eq!(describe(&accepted(EVERYTHING, &[])), EVERYTHING.replace("hunter2", "********"));
}

#[test]
fn description_hides_secrets_that_came_from_files() {
    let file = "upstream = 'redis+sentinel://s/m'\nupstream_password_file = 'password'\n\
        sentinel_password_file = 'password'\nadmin_token_file = 'password'";
    let description = describe(&accepted(file, &[]));
    assert!(
        !description.contains("hunter2") && description.matches("********").count() == 3,
        "{description}"
    );
}

#[test]
fn bom_crlf_and_letter_case_change_nothing() {
    let mut saved = format!("\u{feff}\n{EVERYTHING}").replace('\n', " \r\n");
    for word in ["json", "fallback", "optional", "miss", "shadow", "300ms", "1m 30s", "200/s", "64MiB"] {
        saved = saved.replace(&format!("\"{word}\""), &format!("\" {}\"", word.to_uppercase()));
    }
    assert_eq!(describe(&accepted(&saved, &[])), describe(&accepted(EVERYTHING, &[])));
}

#[test]
fn relative_paths_start_at_the_file_or_for_flags_at_the_working_directory() {
    let folder = Folder::new();
    let file = "history = 'h.jsonl'\n[warm]\nbase = 'http://app'\nurls = 'urls.txt'";
    let settings = folder.load(file, &[]).unwrap();
    assert_eq!(settings.history, Some(folder.0.path().join("h.jsonl")));
    assert_eq!(settings.warm.unwrap().source, WarmSource::Urls(folder.0.path().join("urls.txt")));
    assert_eq!(folder.load(file, &["--history", "here"]).unwrap().history, Some("here".into()));
}

#[test]
fn unknown_and_misplaced_settings_get_advice() {
    assert_refused(
        &rule_with("jiter = '1%'"),
        &[],
        &["snowshed.toml, line 3: `jiter`", "did you mean `jitter`"],
    );
    assert_refused("\u{feff}\r\n\r\nLISTEN = 'h:1'", &[], &["line 3", "did you mean `listen`"]);
    assert_refused("[[rules]]\nmatch = '*'", &[], &["line 1", "did you mean `rule`"]);
    assert_refused("[warm]\nzzz = 'hunter2'", &[], &["line 2", "valid here: base, host"]);
    assert_refused(&rule_with("listen = 'h:1'"), &[], &["line 3", "top of the file"]);
    assert_refused("stale = '1s'", &[], &["belongs in a [[rule]]"]);
    assert_refused("[rule]\nmatch = '*'", &[], &["double brackets"]);
    assert_refused("[[warm]]", &[], &["single brackets"]);
    assert_refused("\n\n[[rule]]\nname = 'a'", &[], &["line 3: `match`", "missing"]);
}

#[test]
fn syntax_errors_name_the_line_without_showing_it() {
    assert_refused("\nupstream = 'redis://:hunter2@h", &[], &["line 2: `upstream`", "not valid TOML"]);
    assert_refused("admin_token = hunter2", &[], &["line 1: `admin_token`"]);
    assert_refused("admin_token = 'hunter2'\nadmin_token = 'hunter2'", &[], &["line 2", "duplicate"]);
    assert_refused("hunter2", &[], &["line 1"]);
}

#[test]
fn unreadable_files_are_refused() {
    assert_refused(&"#".repeat((1 << 20) + 1), &[], &["--config", "larger than 1 MiB"]);
    assert_refused(&format!("a = {}", "[".repeat(100_000)), &[], &["not valid TOML"]);
    assert!(Folder::new().load(b"\n# caf\xe9", &[]).err().unwrap().contains("line 2: not UTF-8"));
    let missing = load(&flags(&["--config", "/no/such.toml"])).err().unwrap();
    assert!(missing.to_string().contains("cannot read /no/such.toml"));
}

#[test]
fn no_setting_is_accepted_and_then_ignored() {
    for section in Section::ALL {
        for name in section.names() {
            let (heading, needed) = match section {
                Section::Top => ("", &[][..]),
                Section::Rule => ("[[rule]]", &["match = '*'", "absent = ''"][..]),
                Section::Preset => ("[[preset]]", &["name = 'rails'"][..]),
                Section::Warm => ("[warm]", &["base = 'http://app'", "access_log = 'log'"][..]),
            };
            let others: Vec<_> =
                needed.iter().copied().filter(|line| !line.starts_with(&format!("{name} "))).collect();
            let file = format!("{heading}\n{name} = [['hunter2']]\n{}", others.join("\n"));
            assert_refused(&file, &[], &[&format!("`{name}`")]);
        }
    }
}

#[test]
fn warm_up_needs_a_site_and_one_source() {
    for (lines, phrase) in [
        ("urls = 'u'", "`base`: missing"),
        ("base = 'app:8080'\nurls = 'u'", "http://"),
        ("base = 'http://a:hunter2@app'\nurls = 'u'", "no user, password"),
        ("base = 'http://app'", "needs `urls`"),
        ("base = 'http://app'\nurls = 'u'\naccess_log = 'l'", "keep one"),
        ("base = 'http://app'\nurls = 'u'\ntop = 5", "needs `access_log`"),
        ("base = 'http://app'\nurls = 'u'\nhost = \"a\\r\\nb: c\"", "host name"),
    ] {
        assert_refused(&format!("[warm]\n{lines}"), &[], &[phrase]);
    }
}

proptest! {
    #[test]
    fn any_value_is_refused_by_name_or_described_faithfully(
        line in select(EVERYTHING.lines().filter(|line| line.contains(" = ")).collect::<Vec<_>>()),
        value in prop_oneof!["-?[0-9]{1,22}(\\.[0-9]{1,3})?(%|ms|s|h|y|/s|/m|KB|GiB)?", "[\\PC\n]{0,12}"],
    ) {
        let name = line.split(' ').next().unwrap();
        let changed = format!("\n{name} = {}\n", toml::Value::from(value));
        let folder = Folder::new();
        match folder.load(format!("\n{EVERYTHING}").replace(&format!("\n{line}\n"), &changed), &[]) {
            Ok(settings) => {
                let description = describe(&settings);
                prop_assert_eq!(describe(&folder.load(&description, &[]).unwrap()), description);
            }
            Err(message) => {
                // A pattern can be at odds with another setting, which is then the one that is named.
                let is_quoted = name == "match" && message.contains("matches");
                prop_assert!(is_quoted || message.contains(&format!("`{name}`")), "{}", message);
            }
        }
    }
}
