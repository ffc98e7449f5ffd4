//! The effective settings, written back as TOML.

use std::{path::Path, time::Duration};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use toml::Value;

use super::{
    Address, KeyPair, Settings, Topology, Upstream, Warm, WarmSource,
    load::LOG_FORMATS,
    rule::{GUARDS, OUTAGES, OVERFLOWS, PRIORITIES},
};
use crate::protect::{
    glob::Glob,
    rules::{Absence, Caps, OnOutage, Rule, Span, Stale},
};

const HIDDEN: &str = "********";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Defaults are filled in, presets are expanded, and secrets are hidden.
pub fn describe(settings: &Settings) -> String {
    let mut page = Page::default();
    page.set("listen", settings.listen.to_string());
    page.key_pair("listen", settings.listen_tls.as_ref());
    page.upstream(&settings.upstream);
    page.set("protected_mode", settings.protected_mode);
    page.set("max_clients", settings.max_clients as i64);
    page.maybe("max_memory", settings.max_memory.map(size));
    page.set("drain", duration(settings.drain));
    page.maybe(
        "max_fills",
        settings.caps.max_fills.is_none().then_some(if settings.has_automatic_cap { "auto" } else { "off" }),
    );
    page.caps(settings.caps);
    page.maybe("slow_fill", settings.slow_fill.map(duration));
    page.set("outage_timeout", duration(settings.outage_timeout));
    page.set("local_memory", size(settings.local_memory));
    page.maybe("admin", settings.admin.as_ref().map(Address::to_string));
    page.maybe("admin_token", settings.admin_token.as_ref().map(|_| HIDDEN));
    page.maybe("history", settings.history.as_deref().map(path));
    page.choice("log_format", LOG_FORMATS, settings.log_format);
    if let Some(warm) = &settings.warm {
        page.warm(warm);
    }
    settings.rules.iter().for_each(|rule| page.rule(rule));
    settings.notes.iter().for_each(|note| page.line(&format!("\n# Note: {note}.")));
    if settings.rules.is_empty() {
        page.line("\n# No rule, so nothing is protected. Add --protect, --preset or a [[rule]].");
    }
    page.0
}

pub fn describe_rule(rule: &Rule) -> String {
    let mut page = Page::default();
    page.rule(rule);
    page.0.trim().to_owned()
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, text: &str) {
        self.0.extend([text, "\n"]);
    }

    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.line(&format!("{name} = {}", value.into()));
    }

    fn maybe(&mut self, name: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    fn choice<T: PartialEq>(&mut self, name: &str, options: &[(&str, T)], chosen: T) {
        self.maybe(name, options.iter().find(|(_, value)| *value == chosen).map(|(word, _)| *word));
    }

    fn bytes(&mut self, name: &str, bytes: &[u8]) {
        match str::from_utf8(bytes) {
            Ok(text) if !text.contains(char::is_control) => self.set(name, text),
            _ => self.set(&format!("{name}_hex"), hex::encode(bytes)),
        }
    }

    fn key_pair(&mut self, side: &str, pair: Option<&KeyPair>) {
        self.maybe(&format!("{side}_cert"), pair.map(|pair| path(&pair.cert)));
        self.maybe(&format!("{side}_key"), pair.map(|pair| path(&pair.key)));
    }

    fn caps(&mut self, caps: Caps) {
        self.maybe("max_fills", caps.max_fills.map(|count| count as i64));
        self.maybe("fleet_max_fills", caps.fleet_max_fills.map(|count| count as i64));
        self.maybe("max_miss_rate", caps.max_miss_rate.map(|rate| format!("{rate}/s")));
    }

    fn upstream(&mut self, upstream: &Upstream) {
        self.set("upstream", upstream_url(upstream));
        if let Some(tls) = &upstream.tls {
            self.maybe("upstream_ca", tls.ca.as_deref().map(path));
            self.maybe("upstream_tls_name", tls.name.as_deref());
            self.key_pair("upstream", tls.client.as_ref());
        }
        if let Topology::Sentinel { credentials: Some(login), .. } = &upstream.topology {
            self.maybe(
                "sentinel_user",
                login.user.as_deref().map(|user| String::from_utf8_lossy(user).into_owned()),
            );
            self.set("sentinel_password_file", HIDDEN);
        }
    }

    fn warm(&mut self, warm: &Warm) {
        self.line("\n[warm]");
        self.set("base", warm.base.as_str());
        self.maybe("host", warm.host.as_deref());
        match &warm.source {
            WarmSource::Urls(list) => self.set("urls", path(list)),
            WarmSource::AccessLog { path: log, top } => {
                self.set("access_log", path(log));
                self.set("top", *top as i64);
            }
        }
    }

    fn rule(&mut self, rule: &Rule) {
        let texts = |globs: &[Glob]| globs.iter().map(Glob::to_string).collect::<Vec<_>>();
        self.line("\n[[rule]]");
        self.set("name", rule.name.as_str());
        self.set("match", texts(&rule.patterns));
        self.maybe("except", (!rule.except.is_empty()).then(|| texts(&rule.except)));
        self.maybe("db", rule.db);
        self.set("observe", rule.observe);
        let jitter = format!("{}{}", if rule.jitter.early { "-" } else { "" }, span(rule.jitter.span));
        // Setting the default is not the same as leaving it out, since only a jitter that is set moves deadlines.
        self.set(if rule.jitter.chosen { "jitter" } else { "# by default, jitter" }, jitter);
        let stale = match rule.stale {
            Stale::Auto => "auto".into(),
            Stale::Off => "0s".into(),
            Stale::Window(window) => span(window),
        };
        self.set("stale", stale);
        self.set("wait", rule.wait.map_or("auto".into(), duration));
        self.set("lease", rule.lease.map_or("auto".into(), duration));
        self.maybe("max_held", rule.max_held.map(|count| count as i64));
        self.set("max_stall", duration(rule.max_stall));
        self.set("fence", rule.fence);
        self.set("reload", rule.reload);
        self.maybe("invalidated_by", Some(rule.invalidated_by.clone()).filter(|keys| !keys.is_empty()));
        self.set("fill_nx", rule.fill_nx);
        self.maybe("local", rule.local.map(duration));
        self.caps(rule.caps);
        self.choice("overflow", OVERFLOWS, rule.overflow);
        if let Some(fallback) = &rule.fallback {
            self.bytes("fallback", fallback);
        }
        self.choice("priority", PRIORITIES, rule.priority);
        self.choice("on_outage", OUTAGES, rule.on_outage);
        self.maybe("outage_ttl", (rule.on_outage == OnOutage::Miss).then(|| duration(rule.outage_ttl)));
        self.maybe("loader", rule.loader.as_deref());
        if let Some(absence) = &rule.absence {
            self.absence(absence);
        }
    }

    fn absence(&mut self, absence: &Absence) {
        self.bytes("absent", &absence.marker);
        self.set("absent_ttl", duration(absence.ttl));
        self.maybe("valid", absence.valid.as_ref().map(|regex| regex.as_str()));
        self.maybe("range", absence.range.as_ref().map(|range| vec![*range.start(), *range.end()]));
        self.maybe("bloom", absence.bloom.as_deref());
        self.choice("guard", GUARDS, absence.shadow);
    }
}

fn upstream_url(upstream: &Upstream) -> String {
    let scheme = if upstream.tls.is_some() { "rediss" } else { "redis" };
    let login = upstream.credentials.as_ref().map_or(String::new(), |login| {
        format!("{}:{HIDDEN}@", percent_encode(login.user.as_deref().unwrap_or_default(), RESERVED))
    });
    let list = |servers: &[Address]| servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
    match &upstream.topology {
        Topology::Single(Address::Unix(socket)) => format!("unix://{login}{}", socket.display()),
        Topology::Single(server) => format!("{scheme}://{login}{server}"),
        Topology::Cluster(seeds) => format!("{scheme}+cluster://{login}{}", list(seeds)),
        Topology::Sentinel { sentinels, name, .. } => {
            format!(
                "{scheme}+sentinel://{login}{}/{}",
                list(sentinels),
                percent_encode(name.as_bytes(), RESERVED)
            )
        }
    }
}

fn duration(length: Duration) -> String {
    humantime::format_duration(length).to_string()
}

fn span(span: Span) -> String {
    match span {
        // Rounded, or 7% would come back as 7.000000000000001%.
        Span::Share(share) => format!("{}%", (share * 1e11).round() / 1e9),
        Span::Fixed(length) => duration(length),
        Span::TtlUpTo(_) => "auto".into(),
    }
}

fn size(bytes: u64) -> String {
    if bytes.is_multiple_of(1 << 20) { format!("{}MiB", bytes >> 20) } else { format!("{bytes}B") }
}

fn path(path: &Path) -> String {
    path.display().to_string()
}
