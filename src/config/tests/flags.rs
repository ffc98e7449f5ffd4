use std::{process::Command, time::Duration};

use super::*;
use crate::protect::rules::{Jitter, Span, Stale};

fn names(settings: &Settings) -> Vec<&str> {
    settings.rules.iter().map(|rule| rule.name.as_str()).collect()
}

#[test]
fn timing_flags_shape_protect_and_presets_but_not_the_files_rules() {
    let args =
        ["--preset", "Django", "--protect", "a,b:*", "--jitter", "-15%", "--stale", "60s", "--wait", "0s"];
    let settings = accepted(&rule_with(""), &args);
    assert_eq!(names(&settings), ["a,b:*", "post:*", "django"]);
    for rule in ["a,b:*", "django"].map(|name| settings.rules.named(name).unwrap()) {
        assert_eq!(rule.jitter, Jitter { span: Span::Share(0.15), early: true, chosen: true });
        assert_eq!(
            (rule.stale, rule.wait),
            (Stale::Window(Span::Fixed(Duration::from_secs(60))), Some(Duration::ZERO))
        );
    }
    assert_eq!(settings.rules.named("post:*").unwrap().stale, Stale::Auto);
}

#[test]
fn flags_win_over_the_file() {
    let file = format!("listen = 'a:1'\npreset = ['rails']\n{}", rule_with("fill_nx = true"));
    let settings = accepted(
        &file,
        &["--listen", "b:2", "--preset", "keyv", "--protect", "post:*", "--protect", "post:*"],
    );
    assert_eq!(settings.listen, tcp("b", 2));
    assert_eq!(names(&settings), ["post:*", "keyv"]);
    assert!(!settings.rules.named("post:*").unwrap().fill_nx);
}

#[test]
fn wrong_flags_are_named_with_their_variable() {
    assert_refused("", &["--protect", "*", "--wait", "soon"], &["--wait (or SNOWSHED_WAIT)", "\"500ms\""]);
    assert_refused("", &["--log-format", "xml"], &["SNOWSHED_LOG_FORMAT", "text, json"]);
    assert_refused("", &["--preset", "joomla"], &["--preset", "django", "wordpress"]);
    assert_refused("", &["--protect", ""], &["--protect", "\"cache:*\""]);
    assert_refused("", &["--protect", "rails", "--preset", "rails"], &["--protect", "name of a preset"]);
    assert_refused(&rule_with(""), &["--stale", "1s"], &["--stale", "set it in the [[rule]]"]);
}

#[test]
fn every_flag_reaches_the_setting_of_its_name() {
    for arg in Flags::augment_args(clap::Command::new("snowshed")).get_arguments() {
        let (name, long) = (arg.get_id().as_str(), arg.get_long().unwrap());
        assert_eq!(arg.get_env().unwrap().to_str().unwrap(), format!("SNOWSHED_{}", name.to_uppercase()));
        let mut table = table::Table::new(error::Origin::Flag);
        flags(&[&format!("--{long}=x")]).lay_over(&mut table);
        assert_eq!(table.get(name).is_some(), !["config", "default_listen"].contains(&name), "{name}");
    }
}

/// Runs itself again as a child process, since a test cannot safely set its own variables.
#[test]
fn variables_sit_between_flags_and_the_file() {
    if std::env::var_os("VARIABLES_ARE_SET").is_none() {
        let child = Command::new(std::env::current_exe().unwrap())
            .arg("variables_sit_between_flags_and_the_file")
            .env_clear()
            .envs([
                ("VARIABLES_ARE_SET", "1"),
                ("SNOWSHED_LISTEN", "variable:1"),
                ("SNOWSHED_MAX_CLIENTS", "2"),
                ("SNOWSHED_ADMIN", ""),
                ("SNOWSHED_PROTECT", "a:*, b:*"),
                ("SNOWSHED_PRESET", "keyv, flask"),
                ("SNOWSHED_UPSTREAM", "redis://:hunter2@h"),
                ("SNOWSHED_ADMIN_TOKEN", "hunter2"),
            ])
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&child.stdout);
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let file = Folder::new();
    let path = file.write("s.toml", "listen = 'file:1'\nmax_clients = 3\nadmin = 'file:2'");
    let mut command = Flags::augment_args(clap::Command::new("snowshed"));
    assert!(!command.render_long_help().to_string().contains("hunter2"));
    let matches = command.get_matches_from(["snowshed", "--listen", "flag:1", "--config", &path]);
    let settings = load(&Flags::from_arg_matches(&matches).unwrap()).unwrap();
    assert_eq!((&settings.listen, settings.max_clients), (&tcp("flag", 1), 2));
    assert_eq!(settings.admin, Some(tcp("file", 2)));
    assert_eq!(names(&settings), ["a:*", "b:*", "flask", "keyv"]);
}

#[test]
fn the_image_s_listen_address_gives_way_to_any_other() {
    let listen = |file, args: &[&str]| {
        accepted(file, &[args, &["--default-listen", "0.0.0.0:6380"]].concat()).listen.to_string()
    };
    assert_eq!(listen("", &[]), "0.0.0.0:6380");
    assert_eq!(listen("listen = '127.0.0.1:7000'", &[]), "127.0.0.1:7000");
    assert_eq!(listen("", &["--listen", "127.0.0.1:7001"]), "127.0.0.1:7001");
}
