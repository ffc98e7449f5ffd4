//! The name of every setting, and advice for a name that is not one.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Section {
    Top,
    Rule,
    Preset,
    Warm,
}

const TOP: &str = "listen listen_cert listen_key protected_mode max_clients max_memory drain \
    upstream upstream_user upstream_password_file upstream_ca upstream_tls_name upstream_cert upstream_key \
    sentinel_user sentinel_password_file preset observe max_fills fleet_max_fills max_miss_rate slow_fill \
    outage_timeout local_memory admin admin_token admin_token_file history log_format rule warm";
const RULE: &str = "name match except db observe jitter stale wait lease max_held max_stall fence invalidated_by fill_nx local \
    reload max_fills fleet_max_fills max_miss_rate overflow fallback fallback_hex priority on_outage outage_ttl loader \
    absent absent_hex absent_ttl valid range bloom guard";
const PRESET: &str = "name prefix db";
const WARM: &str = "base host urls access_log top";

impl Section {
    pub const ALL: [Self; 4] = [Self::Top, Self::Rule, Self::Preset, Self::Warm];

    pub fn names(self) -> impl Iterator<Item = &'static str> {
        match self {
            Self::Top => TOP,
            Self::Rule => RULE,
            Self::Preset => PRESET,
            Self::Warm => WARM,
        }
        .split(' ')
    }

    pub fn has(self, name: &str) -> bool {
        self.names().any(|known| known == name)
    }

    /// What to tell someone who wrote `name` in this section, which has no such setting.
    pub fn advise_on(self, name: &str) -> String {
        match Self::ALL.into_iter().find(|section| section.has(name)) {
            Some(Self::Top) => return "belongs at the top of the file, above any [[rule]] or [warm]".into(),
            Some(Self::Rule) => return "belongs in a [[rule]]".into(),
            Some(Self::Preset) => return "belongs in a [[preset]]".into(),
            Some(Self::Warm) => return "belongs in [warm]".into(),
            None => {}
        }
        let typed: String = name.to_lowercase().chars().take(64).collect();
        let likeness = self.names().map(|known| (strsim::jaro_winkler(&typed, known), known));
        match likeness.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((score, known)) if score > 0.8 => format!("unknown setting; did you mean `{known}`?"),
            _ => format!("unknown setting; valid here: {}", self.names().collect::<Vec<_>>().join(", ")),
        }
    }
}
