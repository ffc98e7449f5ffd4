use proptest::{collection::vec, option, prelude::*};

use super::*;

fn globs(patterns: &[impl AsRef<[u8]>]) -> Vec<Glob> {
    patterns.iter().map(|pattern| Glob::new(pattern.as_ref())).collect()
}

fn rule(patterns: &[&str]) -> Rule {
    Rule { patterns: globs(patterns), ..Rule::with_defaults(patterns[0]) }
}

fn name<'r>(rules: &'r RuleSet, db: u32, key: &str) -> Option<&'r str> {
    rules.find(db, key.as_bytes()).map(|rule| rule.name.as_str())
}

#[test]
fn first_rule_wins_whichever_prefix_is_longer() {
    let rules =
        RuleSet::new(vec![rule(&["post:draft:*"]), rule(&["*:feed"]), rule(&["post:*"]), rule(&["post:1*"])]);
    assert_eq!(name(&rules, 0, "post:draft:feed"), Some("post:draft:*"));
    assert_eq!(name(&rules, 0, "post:1:feed"), Some("*:feed"));
    assert_eq!(name(&rules, 0, "post:1"), Some("post:*"));
    assert!(matches!(rules.coverage(0, b"post"), Coverage::NoMatch));
    assert_eq!(rules.named("post:*").unwrap().index, 2);
}

#[test]
fn excepted_key_does_not_fall_to_a_later_rule() {
    let rules = RuleSet::new(vec![Rule { except: globs(&["*:draft"]), ..rule(&["post:*"]) }, rule(&["*"])]);
    assert!(matches!(rules.coverage(0, b"post:draft"), Coverage::Excepted(rule) if rule.index == 0));
}

#[test]
fn rule_for_another_database_is_passed_over() {
    let rules = RuleSet::new(vec![Rule { db: Some(1), ..rule(&["post:*"]) }, rule(&["*"])]);
    assert_eq!(name(&rules, 1, "post:1"), Some("post:*"));
    assert_eq!(name(&rules, 0, "post:1"), Some("*"));
}

#[test]
fn pattern_excuses_only_its_own_words_and_keys() {
    let rules = RuleSet::new(vec![rule(&["page:*", "page:login:*", "sessions:*"])]);
    assert!(rules.find(0, b"sessions:list").is_some());
    assert!(rules.find(0, b"page:login:form").is_some());
    assert!(matches!(rules.coverage(0, b"sessions:1:csrf"), Coverage::SensitiveWord(_, "csrf")));
    assert!(matches!(rules.coverage(0, b"page:session:1"), Coverage::SensitiveWord(_, "session")));
}

#[test]
fn id_comes_from_the_pattern_that_fits() {
    let rule = rule(&["post:*", "*:article:*:html"]);
    assert_eq!(rule.id_of(b"en:article:7:html"), Some(&b"7"[..]));
    assert_eq!(rule.id_of(b"page:7"), None);
}

#[test]
fn spans_follow_the_ttl_and_never_overflow() {
    assert_eq!(Span::Share(0.15).millis(100_000), 15_000);
    assert_eq!(Span::Fixed(Duration::from_secs(3)).millis(100_000), 3000);
    assert_eq!([10_000, 100_000].map(|ttl| AUTO_WINDOW.millis(ttl)), [10_000, 60_000]);
    assert_eq!(Span::Share(100.0).millis(u64::MAX), LONGEST_SPAN_MS);
}

proptest! {
    #[test]
    fn index_agrees_with_trying_each_rule_in_turn(
        specs in vec((vec("(|[ab]{1,4})[*?]?[ab]{0,3}[*]?", 1..3), option::of(0..2u32)), 0..12),
        keys in vec("[ab]{0,5}", 30),
    ) {
        let build = |(patterns, db): &(Vec<String>, _)| Rule { patterns: globs(patterns), db: *db, ..rule(&["-"]) };
        let rules = RuleSet::new(specs.iter().map(build).collect());
        for key in keys.iter().map(String::as_bytes) {
            let fits = |rule: &Rc<Rule>| rule.db != Some(1) && rule.patterns.iter().any(|glob| glob.matches(key));
            prop_assert_eq!(rules.find(0, key).map(|rule| rule.index), rules.iter().position(fits));
        }
    }
}
