use std::{rc::Rc, time::Duration};

use super::*;
use crate::protect::rules::{AUTO_WINDOW, Jitter, Rule, Span, Stale};

fn rule(lines: &str) -> Rc<Rule> {
    Rc::clone(accepted(&rule_with(lines), &[]).rules.named("post:*").unwrap())
}

#[test]
fn bare_rule_has_the_defaults() {
    let bare = rule("");
    assert_eq!(format!("{bare:?}"), format!("{:?}", Rule::with_defaults("post:*")));
    assert_eq!(bare.jitter, Jitter { span: Span::Share(0.15), early: true, chosen: false });
    assert_eq!((bare.stale, bare.wait, bare.lease), (Stale::Auto, None, None));
    let marked = rule("absent = ' '");
    let absence = marked.absence.as_ref().unwrap();
    assert_eq!(
        (&absence.marker[..], absence.ttl, absence.shadow),
        (&b" "[..], Duration::from_secs(60), false)
    );
}

#[test]
fn values_mean_what_they_say() {
    let fixed = |seconds| Span::Fixed(Duration::from_secs(seconds));
    assert_eq!(rule("jitter = '-30s'").jitter, Jitter { span: fixed(30), early: true, chosen: true });
    assert!(rule("jitter = '15%'").jitter.chosen);
    assert_eq!(rule("stale = '5M'").stale, Stale::Window(fixed(300)));
    assert_eq!(rule("stale = '200%'").stale, Stale::Window(Span::Share(2.0)));
    assert_eq!(["'0s'", "'0%'", "0"].map(|zero| rule(&format!("stale = {zero}")).stale), [Stale::Off; 3]);
    assert_eq!(rule("lease = 'AUTO'").lease, None);
    assert_eq!(rule("local = '0s'").local, None);
    assert_eq!(rule("max_miss_rate = '600/m'").caps.max_miss_rate, Some(10.0));
    assert_eq!(rule("max_fills = 1_000").caps.max_fills, Some(1000));
    assert_eq!(rule("fallback_hex = '4E 3b'").fallback.as_deref(), Some(&b"N;"[..]));
}

#[test]
fn loader_sets_the_automatic_window() {
    assert_eq!(rule("loader = 'http://app/{key}'").stale, Stale::Window(AUTO_WINDOW));
    assert_eq!(rule("loader = 'http://app/{key}'\nstale = '10%'").stale, Stale::Window(Span::Share(0.1)));
}

#[test]
fn wrong_value_is_refused_with_its_line_and_what_is_valid() {
    for (lines, phrase) in [
        ("wait = 'soon'", "\"500ms\""),
        ("wait = 800", "with its unit"),
        ("wait = '99999999999999999999999y'", "to 5m"),
        ("wait = '1us'", "duration"),
        ("local = '5001ms'", "to 5s"),
        ("lease = '0s'", "or \"auto\""),
        ("jitter = '101%'", "\"100%\""),
        ("jitter = '-100%'", "\"-90%\""),
        ("jitter = '--5%'", "share"),
        ("jitter = 'NaN%'", "share"),
        ("jitter = 0.15", "share"),
        ("stale = '-1s'", "\"auto\""),
        ("stale = '31d'", "30d"),
        ("db = -1", "whole number"),
        ("max_fills = 0", "from 1"),
        ("max_miss_rate = 200", "\"200/s\""),
        ("max_miss_rate = 'inf/s'", "\"200/s\""),
        ("fill_nx = 'maybe'", "true, false"),
        ("name = \"a\\nb\"", "control"),
        ("overflow = 'drop'", "miss, error, fallback"),
        ("overflow = 'fallback'", "needs `fallback`"),
        ("fallback_hex = 'abc'", "hexadecimal"),
        ("absent = false", "in quotes"),
        ("absent_hex = '00'\nabsent = ''", "keep one"),
        ("absent_ttl = '301s'\nabsent = ''", "to 5m"),
        ("valid = '(hunter2'\nabsent = ''", "unclosed group"),
        ("range = [9, 1]\nabsent = ''", "lower first"),
        ("range = [1]\nabsent = ''", "two whole numbers"),
        ("valid = 'x'", "needs `absent`"),
        ("range = [1, 2]", "needs `absent`"),
        ("bloom = 'ids'", "needs `absent`"),
        ("loader = 'http://app/cache'", "{key}"),
        ("loader = 'http://{key}/{key}'", "path or query"),
        ("loader = 'http:///{key}'", "path or query"),
        ("loader = 'http://app/#{key}'", "fragment"),
        ("loader = 'https://app/{key}'", "http://"),
        ("loader = 'http://a:hunter2@app/{key}'", "no user, password"),
        ("loader = 'http://app/{key}'\nstale = '0s'", "`stale` cannot be zero"),
    ] {
        let place = format!("line 3: `{}`", lines.split(' ').next().unwrap());
        assert_refused(&rule_with(lines), &[], &[&place, phrase]);
    }
}

#[test]
fn patterns_must_exist_and_have_an_id_where_one_is_checked() {
    assert_refused("[[rule]]\nmatch = []", &[], &["at least one"]);
    assert_refused(&format!("[[rule]]\nmatch = '{}'", "a".repeat(1025)), &[], &["1024 bytes"]);
    for check in ["range = [1, 2]", "bloom = 'ids'"] {
        assert_refused(
            &format!("[[rule]]\nmatch = ['a:*', 'b:\\*']\nabsent = ''\n{check}"),
            &[],
            &["needs a *"],
        );
    }
}

#[test]
fn a_pattern_may_not_take_part_of_the_id() {
    for check in ["range = [1, 9]", "bloom = 'ids'"] {
        for pattern in ["post:[0-9]*", "*:post:?*", "post:*[a-f]"] {
            let text = format!("[[rule]]\nmatch = '{pattern}'\nabsent = ''\n{check}");
            assert_refused(&text, &[], &["would refuse real rows", pattern]);
        }
    }
    for pattern in ["post[:_]*", "site:[0-9]*:post:*", "v?:*:[ab]", "v?:id*"] {
        assert!(!crate::protect::glob::Glob::new(pattern.as_bytes()).clips_last_star(), "{pattern}");
    }
}

#[test]
fn names_are_unique_and_rules_are_counted() {
    assert_refused(&(rule_with("db = 0") + &rule_with("db = 1")), &[], &["line 5", "its own `name`"]);
    assert_refused(&rule_with("name = 'rails'"), &["--preset", "rails"], &["line 3", "its own `name`"]);
    let many = |count| (0..count).map(|n| rule_with(&format!("name = '{n}'"))).collect::<String>();
    assert_eq!(accepted(&many(1000), &[]).rules.len(), 1000);
    assert_refused(&many(1001), &[], &["at most 1000 rules"]);
}
