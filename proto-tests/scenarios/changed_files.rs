//! A changed config file is applied with no signal and no command.

use std::{fs, os::unix::fs::symlink, path::Path, thread, time::Duration};

use crate::support::{Redis, Sidecar, rule, settings, until};

/// Long enough for the sidecar to look at its files several times.
const SEVERAL_POLLS: Duration = Duration::from_secs(2);

fn await_rule(sidecar: &Sidecar, name: &str) {
    until(name, || sidecar.client().call("INFO snowshed").text().contains(&format!("name={name},")));
}

/// Updates a folder as the kubelet does: it writes a new hidden folder, and repoints `..data` to it.
fn project(volume: &Path, version: &str, toml: &str) {
    fs::create_dir(volume.join(version)).unwrap();
    fs::write(volume.join(version).join("rules.toml"), toml).unwrap();
    symlink(version, volume.join("..data_tmp")).unwrap();
    fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
}

#[test]
fn a_swap_of_symbolic_links_changes_the_rules_and_keeps_clients() {
    let (redis, volume) = (Redis::start(), tempfile::tempdir().unwrap());
    let file = volume.path().join("rules.toml");
    project(volume.path(), "..1", &rule("a:* name=one"));
    symlink("..data/rules.toml", &file).unwrap();
    let sidecar = Sidecar::to(redis.url()).env("SNOWSHED_CONFIG", &file.to_string_lossy()).start();
    let mut client = sidecar.client();
    client.ok("SET k v");
    project(volume.path(), "..2", &rule("a:* name=two"));
    await_rule(&sidecar, "two");
    assert_eq!(client.call("GET k"), "v");
}

#[test]
fn a_bad_file_is_reported_once_and_the_old_rules_stay_until_it_is_mended() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "a:* name=old");
    sidecar.rewrite_config(&rule("a:* name=new stael=60s"));
    sidecar.await_log("stael");
    thread::sleep(SEVERAL_POLLS);
    assert_eq!(sidecar.log().matches("stael").count(), 1);
    fs::remove_file(sidecar.path("snowshed.toml")).unwrap();
    sidecar.await_log("cannot read");
    await_rule(&sidecar, "old");
    sidecar.rewrite_config(&rule("a:* name=new"));
    await_rule(&sidecar, "new");
}

#[test]
fn a_file_that_was_left_empty_is_applied_only_on_request() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "a:* name=old");
    sidecar.rewrite_config("");
    sidecar.await_log("is empty");
    thread::sleep(SEVERAL_POLLS);
    assert_eq!([sidecar.stat("rules"), sidecar.stat("reloads_failed")], [1, 1]);
    assert!(format!("{:?}", sidecar.client().call("SNOWSHED FLEET")).contains("is empty"));
    sidecar.client().ok("SNOWSHED RELOAD");
    assert_eq!(sidecar.stat("rules"), 0);
}

#[test]
fn a_file_that_names_a_missing_secret_is_applied_when_the_secret_appears() {
    let redis = Redis::with("--user app on >secret ~* &* +@all");
    let sidecar = Sidecar::start(&redis, "a:* name=old");
    let login = settings("upstream_user=app upstream_password_file=password");
    sidecar.rewrite_config(&(login + &rule("a:* name=new")));
    sidecar.await_log("keeping the old rules");
    fs::write(sidecar.path("password"), "secret").unwrap();
    await_rule(&sidecar, "new");
}

#[test]
fn a_file_that_has_not_changed_is_not_applied_again() {
    let redis = Redis::start();
    let sidecar = Sidecar::start(&redis, "a:* name=old");
    sidecar.rewrite_config(&rule("a:* name=new"));
    sidecar.await_log("the changed files are in use");
    thread::sleep(SEVERAL_POLLS);
    assert_eq!(sidecar.log().matches("reloaded").count(), 1);
}
