//! Combines the flags, the variables and the file into checked settings.

use std::{collections::HashSet, rc::Rc, time::Duration};

use super::{
    Address, Flags, LogFormat, Secret, Settings, SourceFiles, Topology, Warm, WarmSource, address,
    error::{ConfigError, Origin, Result},
    file,
    names::Section,
    presets::{self, Choice},
    rule,
    table::{Entry, Table, Value},
    upstream,
    values::{self, HOUR, MILLISECOND, MINUTE, SECOND, choice, duration, integer},
};
use crate::protect::rules::{Caps, Rule, RuleSet};

pub(super) const LOG_FORMATS: &[(&str, LogFormat)] = &[("text", LogFormat::Text), ("json", LogFormat::Json)];
const SECRET_FILES: [&str; 8] = [
    "listen_cert",
    "listen_key",
    "upstream_ca",
    "upstream_cert",
    "upstream_key",
    "upstream_password_file",
    "sentinel_password_file",
    "admin_token_file",
];
const MAX_RULES: usize = 1000;

/// Reads the file and the secrets anew on each call.
pub fn load(flags: &Flags) -> Result<Settings, ConfigError> {
    let mut source_files = SourceFiles::default();
    flags.config_path().inspect(|path| source_files.add(path));
    let mut table = flags.config_path().map_or(Ok(Table::new(Origin::Flag)), file::read_table)?;
    table.refuse_unknown(Section::Top)?;
    flags.lay_over(&mut table);
    SECRET_FILES.iter().filter_map(|name| table.path(name).ok()?).for_each(|path| source_files.add(&path));
    let default_listen = || Address::Tcp { host: "127.0.0.1".into(), port: 6380 };
    let presets = table.get("preset").map_or(Ok(Vec::new()), presets::choices)?;
    let max_fills = table.scalar("max_fills", values::auto_or(values::max_fills))?.flatten();
    let settings = Settings {
        listen: table.scalar("listen", address::listener)?.unwrap_or_else(default_listen),
        listen_tls: upstream::key_pair(&table, "listen_cert", "listen_key")?,
        upstream: upstream::parse(&table)?,
        protected_mode: table.scalar("protected_mode", values::boolean)?.unwrap_or(true),
        max_clients: table.scalar("max_clients", integer(1..=1_000_000))?.unwrap_or(10_000),
        max_memory: table.scalar("max_memory", values::size)?,
        drain: table.scalar("drain", duration(Duration::ZERO..=HOUR))?.unwrap_or(5 * SECOND),
        rules: Rc::new(RuleSet::new(rules(&table, &presets)?)),
        notes: presets.iter().filter_map(Choice::note).collect(),
        caps: Caps {
            max_fills: max_fills.flatten(),
            fleet_max_fills: table.scalar("fleet_max_fills", values::max_fills)?.flatten(),
            max_miss_rate: table.scalar("max_miss_rate", values::rate)?,
        },
        has_automatic_cap: max_fills.is_none(),
        slow_fill: table.scalar("slow_fill", duration(MILLISECOND..=HOUR))?,
        outage_timeout: table
            .scalar("outage_timeout", duration(10 * MILLISECOND..=MINUTE))?
            .unwrap_or(250 * MILLISECOND),
        local_memory: table.scalar("local_memory", values::size)?.unwrap_or(32 << 20),
        warm: table.get("warm").map(warm).transpose()?,
        admin: table.scalar("admin", address::listener)?,
        admin_token: table.either("admin_token", "admin_token_file")?.map(admin_token).transpose()?,
        source_files,
        history: table.path("history")?,
        log_format: table.scalar("log_format", choice(LOG_FORMATS))?.unwrap_or_default(),
    };
    if matches!(&settings.upstream.topology, Topology::Single(redis) if same_socket(redis, &settings.listen))
    {
        table.forbid(&["listen", "upstream"], "`listen` and `upstream` are the same address; change one")?;
    }
    if settings.admin.as_ref().is_some_and(|admin| same_socket(admin, &settings.listen)) {
        table.forbid(&["admin"], "is the same address as `listen`; choose another port")?;
    }
    Ok(settings)
}

fn same_socket(a: &Address, b: &Address) -> bool {
    let here = |host: &str| matches!(host, "localhost" | "127.0.0.1" | "0.0.0.0");
    match (a, b) {
        (Address::Tcp { host, port }, Address::Tcp { host: other, port: other_port }) => {
            *port != 0 && port == other_port && (host == other || here(host) && here(other))
        }
        _ => a == b,
    }
}

/// Returns the rules in the order that they are tried: those of `--protect`, of the file, and of presets.
fn rules(table: &Table, presets: &[Choice]) -> Result<Vec<Rule>> {
    let (mut rules, presets) = (protect_rules(table)?, preset_rules(table, presets)?);
    if rules.is_empty() && presets.is_empty() {
        let reason =
            "applies to --protect and --preset, and neither is given; in a file, set it in the [[rule]]";
        table.forbid(&["jitter", "stale", "wait", "max_held", "fence"], reason)?;
    }
    let from_flags = rules.len();
    let mut names: HashSet<_> = rules.iter().chain(&presets).map(|rule| rule.name.clone()).collect();
    for section in rule_tables(table)? {
        let rule = rule::parse(section)?;
        if rules[..from_flags].iter().any(|flag| flag.name == rule.name && flag.patterns == rule.patterns) {
            continue;
        }
        if !names.insert(rule.name.clone()) {
            let reason =
                format!("another rule or preset is named {:?}; give this one its own `name`", rule.name);
            section.forbid(&["name", "match"], &reason)?;
        }
        rules.push(rule);
    }
    rules.extend(presets);
    if rules.len() > names.len() {
        table.forbid(
            &["protect"],
            "is also the name of a preset; use --preset, or a pattern such as 'cache:*'",
        )?;
    }
    if rules.len() > MAX_RULES {
        table.forbid(&["rule", "protect"], &format!("expected at most {MAX_RULES} rules"))?;
    }
    let observe = table.scalar("observe", values::boolean)?.unwrap_or(false);
    Ok(rules.into_iter().map(|rule| Rule { observe: observe || rule.observe, ..rule }).collect())
}

fn protect_rules(table: &Table) -> Result<Vec<Rule>> {
    let patterns = table.get("protect").map_or(Ok(Vec::new()), |entry| entry.texts(values::pattern))?;
    let mut seen = HashSet::new();
    let distinct = patterns.iter().map(ToString::to_string).filter(|pattern| seen.insert(pattern.clone()));
    distinct.map(|pattern| rule::with_flagged(table, Rule::with_defaults(&pattern))).collect()
}

/// If one preset is used for several applications, the rules of the later ones get numbered names.
fn preset_rules(table: &Table, presets: &[Choice]) -> Result<Vec<Rule>> {
    let mut rules = Vec::new();
    for uses in presets.chunk_by(|a, b| a.preset.name == b.preset.name) {
        for (number, choice) in (1..).zip(uses) {
            for rule in choice.flagged_rules(table)? {
                let name = if number == 1 { rule.name } else { format!("{}-{number}", rule.name) };
                rules.push(Rule { name, ..rule });
            }
        }
    }
    Ok(rules)
}

fn rule_tables(table: &Table) -> Result<Vec<&Table>> {
    let Some(entry) = table.get("rule") else {
        return Ok(Vec::new());
    };
    let wrong = || entry.error("expected each rule under a [[rule]] heading, with double brackets");
    let Value::List(items) = &entry.value else {
        return Err(wrong());
    };
    items.iter().map(|item| if let Value::Table(rule) = item { Ok(rule) } else { Err(wrong()) }).collect()
}

fn admin_token(entry: &Entry) -> Result<Secret> {
    let token = match entry.name.as_str() {
        "admin_token_file" => file::read_secret(entry)?,
        _ => entry.text(|text| Ok(Secret(text.trim().into())))?,
    };
    if !fits_a_header(&token.0) {
        return Err(entry.error("expected a token of 1 to 1024 ASCII characters, with no spaces"));
    }
    Ok(token)
}

fn fits_a_header(text: &[u8]) -> bool {
    (1..=1024).contains(&text.len()) && text.iter().all(u8::is_ascii_graphic)
}

fn warm(entry: &Entry) -> Result<Warm> {
    let Value::Table(table) = &entry.value else {
        return Err(entry.error("expected one [warm] heading, with single brackets"));
    };
    table.refuse_unknown(Section::Warm)?;
    let base = table.require("base", "\"http://127.0.0.1:8080\"")?.scalar(values::http_url)?;
    if base.query().is_some() {
        table.forbid(&["base"], "expected a URL with no ?query")?;
    }
    let host = table.text("host", |text| {
        let valid = fits_a_header(text.as_bytes()) && !text.contains(['/', '@']);
        valid
            .then(|| text.to_owned())
            .ok_or_else(|| "expected a host name, such as \"www.example.com\"".into())
    })?;
    let source = match table.either("urls", "access_log")? {
        Some(list) if list.name == "urls" => {
            table.forbid(&["top"], "needs `access_log`; every line of `urls` is requested")?;
            WarmSource::Urls(list.path()?)
        }
        Some(log) => {
            let top = table.scalar("top", integer(1..=100_000))?.unwrap_or(100);
            WarmSource::AccessLog { path: log.path()?, top }
        }
        None => return Err(entry.error("needs `urls` (a file, one per line) or `access_log`")),
    };
    Ok(Warm { base, host, source })
}
