use super::*;

fn upstream(url: &str) -> Upstream {
    accepted("", &["--upstream", url]).upstream
}

fn login(user: Option<&str>, password: &str) -> Option<Credentials> {
    Some(Credentials { user: user.map(Into::into), password: Secret(password.into()) })
}

#[test]
fn each_url_form_gives_its_topology() {
    let sentinels = vec![tcp("a", 26379), tcp("b", 2)];
    for (url, topology) in [
        ("redis://my_redis", Topology::Single(tcp("my_redis", 6379))),
        ("REDISS://[::1]:7000/0", Topology::Single(tcp("::1", 7000))),
        ("redis://[::1]/", Topology::Single(tcp("::1", 6379))),
        ("unix:///run/redis@1.sock", Topology::Single(Address::Unix("/run/redis@1.sock".into()))),
        ("rediss+cluster://a:1,b", Topology::Cluster(vec![tcp("a", 1), tcp("b", 6379)])),
        (
            "redis+sentinel://a,b:2/main",
            Topology::Sentinel { sentinels, name: "main".into(), credentials: None },
        ),
    ] {
        let parsed = upstream(url);
        assert_eq!(parsed.tls.is_some(), url.to_lowercase().starts_with("rediss"), "{url}");
        assert_eq!((parsed.topology, parsed.credentials), (topology, None));
    }
}

#[test]
fn credentials_are_decoded() {
    assert_eq!(upstream("redis://:p%40ss@h").credentials, login(None, "p@ss"));
    assert_eq!(upstream("redis+cluster://a%3Ab:c:/#?@d@h,i").credentials, login(Some("a:b"), "c:/#?@d"));
    assert_eq!(upstream("unix://ada:pw@/run/redis.sock").credentials, login(Some("ada"), "pw"));
    assert_eq!(upstream("redis://:@h").credentials, None);
}

#[test]
fn wrong_urls_are_explained_without_being_shown() {
    for (url, phrase) in [
        ("redis://:hunter2@h/3", "each client selects its own"),
        ("redis+sentinel://:hunter2@h/main/3", "each client selects its own"),
        ("redis+sentinel://:hunter2@h", "primary's name"),
        ("redis://hunter2@h", "redis://:password@host"),
        ("redis://h?password=hunter2", "no ?options"),
        ("redis://:hunter2", "redis://host:port"),
        ("redis://:hunter2@h:99999", "redis://host:port"),
        ("redis://:hunter2@h:0", "redis://host:port"),
        ("redis://:hunter2@a,b", "redis+cluster://"),
        ("http://:hunter2@h", "redis://host:port"),
        ("unix://hunter2.sock", "unix:///path"),
        ("localhost:6379", "redis://host:port"),
    ] {
        assert_refused("", &["--upstream", url], &["--upstream (or SNOWSHED_UPSTREAM)", phrase]);
    }
}

#[test]
fn secret_file_is_one_line_however_it_was_saved() {
    let folder = Folder::new();
    let file = "upstream_user = 'ada'\nupstream_password_file = 'saved'";
    for saved in ["p w", "p w\n", "p w\n \t\n", "\u{feff}p w\r\n\r\n"] {
        folder.write("saved", saved);
        assert_eq!(folder.load(file, &[]).unwrap().upstream.credentials, login(Some("ada"), "p w"));
    }
    for saved in ["", "\n", "one\ntwo\n", "p\0w\0"] {
        folder.write("saved", saved);
        assert!(folder.load(file, &[]).err().unwrap().contains("exactly one line"));
    }
}

#[test]
fn password_in_a_flag_wins_over_one_in_the_file() {
    let from_url = accepted("upstream_password_file = 'password'", &["--upstream", "redis://:flag@h"]);
    assert_eq!(from_url.upstream.credentials, login(None, "flag"));
    let folder = Folder::new();
    let args = ["--upstream-password-file", &folder.write("other", "flag")];
    let from_file = folder.load("upstream = 'redis://ada:file@h'", &args).unwrap();
    assert_eq!(from_file.upstream.credentials, login(Some("ada"), "flag"));
}

#[test]
fn sentinels_have_their_own_credentials() {
    let file = "upstream = 'redis+sentinel://:data@s/main'\nsentinel_user = 'ada'\nsentinel_password_file = 'password'";
    let upstream = accepted(file, &[]).upstream;
    assert_eq!(upstream.credentials, login(None, "data"));
    let Topology::Sentinel { credentials, .. } = upstream.topology else { panic!("not Sentinel") };
    assert_eq!(credentials, login(Some("ada"), "hunter2"));
}

#[test]
fn settings_that_would_have_no_effect_or_clash_are_refused() {
    for (file, phrase) in [
        ("upstream_ca = 'ca.pem'", "not encrypted"),
        ("upstream = 'rediss://h'\nupstream_cert = 'c'", "needs `upstream_key`"),
        ("listen_key = 'k'", "needs `listen_cert`"),
        ("upstream_user = 'ada'", "no password"),
        ("upstream_password_file = 'hunter2'", "cannot read"),
        ("upstream = 'redis://:hunter2@h'\nupstream_password_file = 'password'", "keep one"),
        ("sentinel_password_file = 'password'", "redis+sentinel://"),
        ("upstream = 'redis+sentinel://s/m'\nsentinel_user = 'ada'", "needs `sentinel_password_file`"),
        ("admin_token = 'hunter2'\nadmin_token_file = 'password'", "keep one"),
        ("admin_token = 'hunter2 hunter2'", "no spaces"),
        ("listen = '6380'", "host:port"),
        ("listen = 'redis://:hunter2@h:1'", "host:port"),
        ("listen = '0.0.0.0:6379'", "same address"),
        ("admin = 'localhost:6380'", "same address"),
    ] {
        assert_refused(file, &[], &[phrase]);
    }
}

#[test]
fn listeners_may_be_sockets_or_any_free_port() {
    assert_eq!(accepted("listen = 'unix:///run/s.sock'", &[]).listen, Address::Unix("/run/s.sock".into()));
    assert_eq!(accepted("listen = '[::]:0'\nadmin = '[::]:0'", &[]).admin, Some(tcp("::", 0)));
}
