use std::{fs, process::Output, time::SystemTime};

use super::{Deployment, await_watch, on_each_deployment};
use crate::support::{Redis, Sidecar, Site, rule, snowshed, until};

fn site() -> Site {
    Site::start(|request| (if request.path == "/gone" { 404 } else { 200 }, "page".into()))
}

fn section(site: &Site, list: &tempfile::NamedTempFile) -> String {
    fs::write(list, "/\n/post/1\n").unwrap();
    format!("{}[warm]\nbase = '{}'\nurls = '{}'\n", rule("post:*"), site.url(), list.path().display())
}

/// Runs `snowshed warm` with `file` beside its settings.
fn warm(settings: &str, file: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("file"), file).unwrap();
    fs::write(folder.path().join("snowshed.toml"), settings).unwrap();
    snowshed().args(["warm", "--config", "snowshed.toml"]).current_dir(&folder).output().unwrap()
}

on_each_deployment!(one_sidecar_warms_after_a_flush_or_restart);
fn one_sidecar_warms_after_a_flush_or_restart(mut redis: Deployment) {
    let (site, list) = (site(), tempfile::NamedTempFile::new().unwrap());
    let sidecars = [(); 3].map(|()| Sidecar::to(redis.url()).config(&section(&site, &list)).start());
    for sidecar in &sidecars {
        redis.log_in(sidecar.client());
        await_watch(sidecar);
    }
    let await_warm_ups = |count: usize| {
        let logged = |sidecar: &Sidecar, text| sidecar.log().matches(text).count();
        until("every sidecar to decide", || sidecars.iter().all(|it| logged(it, "warms it") >= count));
        until("the warm-up", || {
            sidecars.iter().map(|it| logged(it, "warmed 2 pages")).sum::<usize>() >= count
        });
        assert_eq!(sidecars.iter().map(|it| logged(it, "this sidecar warms it")).sum::<usize>(), count);
        assert_eq!(site.paths(), ["/", "/post/1"].repeat(count));
    };
    await_warm_ups(0);
    redis.primaries().last_mut().unwrap().ok("FLUSHDB");
    await_warm_ups(1);
    redis.restart();
    await_warm_ups(2);
}

#[test]
fn a_reload_can_switch_it_on() {
    let (redis, site, list) = (Redis::start(), site(), tempfile::NamedTempFile::new().unwrap());
    let sidecar = Sidecar::start(&redis, "post:*");
    sidecar.rewrite_config(&section(&site, &list));
    sidecar.client().ok("SNOWSHED RELOAD");
    await_watch(&sidecar);
    sidecar.client().pipeline(["SELECT 1", "FLUSHDB"]);
    sidecar.await_stat("warm_requests", 2);
}

#[test]
fn requests_go_to_the_base_only() {
    let elsewhere = site();
    let (url, moved) = (elsewhere.url(), format!("HTTP/1.1 302 -\r\nLocation: {}/\r\n\r\n", elsewhere.url()));
    let site = Site::raw(move |request| match &request.path[..] {
        "/moved" => moved.clone(),
        _ => "HTTP/1.1 200 OK\r\n\r\npage".into(),
    });
    let settings = format!("[warm]\nbase = '{}'\nhost = 'www.example.com'\nurls = 'file'", site.url());
    let run = warm(&settings, &format!("{url}/a?b=c\n/moved\n{}/d\n", &url["http:".len()..]));

    assert_eq!(String::from_utf8_lossy(&run.stdout), "requested 3 pages, of which 1 failed\n");
    assert!(run.status.success() && String::from_utf8_lossy(&run.stderr).contains("/moved: 302"));
    assert_eq!(site.paths()[..2], ["/a?b=c", "/moved"]);
    assert!(site.requests().iter().all(|request| request.header("host") == Some("www.example.com")));
    assert!(elsewhere.paths().is_empty());
}

#[test]
fn an_access_log_gives_its_top_pages() {
    let (site, year) = (site(), &humantime::format_rfc3339(SystemTime::now()).to_string()[..4]);
    let line = |path| format!("::1 - - [31/Dec/{year}:23:59:59 +0000] \"GET {path} HTTP/1.1\" 200 5\n");
    let log = ["/c", "/b", "/a", "/b", "/a", "/b"].map(line).concat();
    assert!(
        warm(&format!("[warm]\nbase = '{}'\naccess_log = 'file'\ntop = 2", site.url()), &log)
            .status
            .success()
    );
    assert_eq!(site.paths(), ["/b", "/a"]);
}

#[test]
fn a_warm_up_that_achieves_nothing_says_why() {
    let site = site();
    let with = |source: &str| format!("[warm]\nbase = '{}'\n{source}", site.url());
    for (settings, why) in [
        (String::new(), "no [warm] section"),
        (with("urls = 'missing'"), "missing: No such file"),
        (with("access_log = 'file'"), "log format"),
        (with("urls = 'file'"), "all 1 requests"),
    ] {
        let run = warm(&settings, "/gone\n");
        assert!(!run.status.success() && String::from_utf8_lossy(&run.stderr).contains(why), "{run:?}");
    }
}

#[test]
fn a_file_that_yields_no_page_is_a_failure() {
    let old_visit = "::1 - - [01/Jan/2020:00:00:00 +0000] \"GET / HTTP/1.1\" 200 5\n";
    for (source, file, why) in [
        ("access_log", old_visit, "in the last hour"),
        ("access_log", "", "in the last hour"),
        ("urls", "# none yet\n", "no page"),
    ] {
        let run = warm(&format!("[warm]\nbase = '{}'\n{source} = 'file'", site().url()), file);
        assert!(
            run.status.code() == Some(1) && String::from_utf8_lossy(&run.stderr).contains(why),
            "{run:?}"
        );
    }
}
