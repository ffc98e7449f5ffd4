//! The command line and its `SNOWSHED_*` variables.

use std::{
    ffi::{OsStr, OsString},
    path::Path,
};

use clap::{
    builder::{StringValueParser, TypedValueParser},
    parser::ValueSource,
};

use super::{
    error::Origin,
    table::{Table, Value},
};

// Values stay text until `load`, which checks them as it checks the file, and never quotes them.
#[derive(clap::Args, Clone, Default)]
pub struct Flags {
    /// Where clients connect: host:port or unix:///path [default: 127.0.0.1:6380]
    #[arg(long, env = "SNOWSHED_LISTEN", value_name = "ADDR")]
    pub listen: Option<String>,
    /// For the container image: where clients connect if nothing else says
    #[arg(long, env = "SNOWSHED_DEFAULT_LISTEN", hide = true)]
    default_listen: Option<String>,
    /// Redis: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster:// [default: redis://127.0.0.1:6379]
    #[arg(long, env = "SNOWSHED_UPSTREAM", value_name = "URL", hide_env_values = true)]
    pub upstream: Option<String>,
    /// Protect the keys that match, such as 'cache:*'; may be repeated
    #[arg(long, env = "SNOWSHED_PROTECT", value_name = "GLOB", value_parser = PatternsParser)]
    protect: Vec<Patterns>,
    /// Protect a framework's cached data: aspnet, django, drupal, fastapi, flask, keyv, laravel, magento,
    /// rails, spring, symfony or wordpress. Add its prefix and database as in laravel:prefix=shop_,db=0
    #[arg(long, env = "SNOWSHED_PRESET", value_name = "NAME")]
    pub preset: Vec<String>,
    /// Change nothing under any rule, and count what protection would act on
    #[arg(long, env = "SNOWSHED_OBSERVE", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub observe: Option<String>,
    /// Spread expiry by up to this share of the TTL or duration; negative is earlier [default: -15%; 15% with a --stale span]
    #[arg(long, env = "SNOWSHED_JITTER", value_name = "SPAN", allow_hyphen_values = true)]
    pub jitter: Option<String>,
    /// How long an expired value is served while one caller refreshes it [default: auto]
    #[arg(long, env = "SNOWSHED_STALE", value_name = "SPAN")]
    pub stale: Option<String>,
    /// How long a read may be held for another caller's fill [default: auto]
    #[arg(long, env = "SNOWSHED_WAIT", value_name = "DURATION")]
    pub wait: Option<String>,
    /// The most reads that are held for one key [default: no limit]
    #[arg(long, env = "SNOWSHED_MAX_HELD", value_name = "COUNT")]
    pub max_held: Option<String>,
    /// Delete a key when a write of it may hold an outdated row; for cached copies only
    #[arg(long, env = "SNOWSHED_FENCE", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub fence: Option<String>,
    /// The most fills in flight on this sidecar: a number, off or auto [default: auto]
    #[arg(long, env = "SNOWSHED_MAX_FILLS", value_name = "COUNT")]
    pub max_fills: Option<String>,
    /// The most fills in flight on all sidecars together: a number or off [default: off]
    #[arg(long, env = "SNOWSHED_FLEET_MAX_FILLS", value_name = "COUNT")]
    pub fleet_max_fills: Option<String>,
    /// A TOML file of settings and rules
    #[arg(long, env = "SNOWSHED_CONFIG", value_name = "FILE")]
    pub config: Option<OsString>,
    /// Serve metrics, probes and the dashboard here
    #[arg(long, env = "SNOWSHED_ADMIN", value_name = "ADDR")]
    pub admin: Option<String>,
    /// text or json [default: text]
    #[arg(long, env = "SNOWSHED_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<String>,

    /// The token that the dashboard asks for [default: a random one]
    #[arg(long, env = "SNOWSHED_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true, help_heading = ACCESS)]
    pub admin_token: Option<String>,
    /// A file that holds the dashboard's token
    #[arg(long, env = "SNOWSHED_ADMIN_TOKEN_FILE", value_name = "FILE", help_heading = ACCESS)]
    pub admin_token_file: Option<String>,
    /// The Redis user for snowshed's own work
    #[arg(long, env = "SNOWSHED_UPSTREAM_USER", value_name = "USER", help_heading = ACCESS)]
    pub upstream_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, env = "SNOWSHED_UPSTREAM_PASSWORD_FILE", value_name = "FILE", help_heading = ACCESS)]
    pub upstream_password_file: Option<String>,
    /// The user that the Sentinels ask for
    #[arg(long, env = "SNOWSHED_SENTINEL_USER", value_name = "USER", help_heading = ACCESS)]
    pub sentinel_user: Option<String>,
    /// A file that holds the Sentinels' password
    #[arg(long, env = "SNOWSHED_SENTINEL_PASSWORD_FILE", value_name = "FILE", help_heading = ACCESS)]
    pub sentinel_password_file: Option<String>,
    /// Refuse clients on other hosts while Redis asks for no password [default: true]
    #[arg(long, env = "SNOWSHED_PROTECTED_MODE", value_name = "BOOL", help_heading = ACCESS)]
    pub protected_mode: Option<String>,

    /// The authorities that Redis's certificate is checked against [default: the system's]
    #[arg(long, env = "SNOWSHED_UPSTREAM_CA", value_name = "PEM", help_heading = TLS)]
    pub upstream_ca: Option<String>,
    /// The name that Redis's certificate must have [default: the host that is dialled]
    #[arg(long, env = "SNOWSHED_UPSTREAM_TLS_NAME", value_name = "HOST", help_heading = TLS)]
    pub upstream_tls_name: Option<String>,
    /// A client certificate to show to Redis
    #[arg(long, env = "SNOWSHED_UPSTREAM_CERT", value_name = "PEM", help_heading = TLS)]
    pub upstream_cert: Option<String>,
    /// The client certificate's private key
    #[arg(long, env = "SNOWSHED_UPSTREAM_KEY", value_name = "PEM", help_heading = TLS)]
    pub upstream_key: Option<String>,
    /// A certificate to show to clients, who must then use TLS
    #[arg(long, env = "SNOWSHED_LISTEN_CERT", value_name = "PEM", help_heading = TLS)]
    pub listen_cert: Option<String>,
    /// The listener's private key
    #[arg(long, env = "SNOWSHED_LISTEN_KEY", value_name = "PEM", help_heading = TLS)]
    pub listen_key: Option<String>,

    /// The most clients connected at once [default: 10000]
    #[arg(long, env = "SNOWSHED_MAX_CLIENTS", value_name = "COUNT", help_heading = PROCESS)]
    pub max_clients: Option<String>,
    /// How long to keep serving after SIGTERM [default: 5s]
    #[arg(long, env = "SNOWSHED_DRAIN", value_name = "DURATION", help_heading = PROCESS)]
    pub drain: Option<String>,
    /// Append each minute's figures to this file
    #[arg(long, env = "SNOWSHED_HISTORY", value_name = "FILE", help_heading = PROCESS)]
    pub history: Option<String>,
}

const ACCESS: &str = "Access";
const TLS: &str = "TLS";
const PROCESS: &str = "Process";

impl Flags {
    pub(super) fn config_path(&self) -> Option<&Path> {
        self.config.as_deref().filter(|path| !path.is_empty()).map(Path::new)
    }

    /// Writes each flag that was given over the setting of the same name.
    /// An empty one counts as not given, since that is how Compose passes an unset variable.
    pub(super) fn lay_over(&self, table: &mut Table) {
        macro_rules! named {
            ($($field:ident)*) => { [$((stringify!($field), &self.$field)),*] };
        }
        let default_listen = self.default_listen.clone().filter(|_| table.get("listen").is_none());
        let singles = named!(
            listen upstream observe jitter stale wait max_held fence max_fills fleet_max_fills admin log_format
            admin_token admin_token_file
            upstream_user upstream_password_file sentinel_user sentinel_password_file protected_mode
            upstream_ca upstream_tls_name upstream_cert upstream_key listen_cert listen_key max_clients drain history
        );
        for (name, text) in [("listen", &default_listen)].into_iter().chain(singles) {
            if let Some(text) = text.clone().filter(|text| !text.is_empty()) {
                table.set(name, Origin::Flag, Value::Text(text));
            }
        }
        let patterns = self.protect.iter().flat_map(|patterns| &patterns.0).collect::<Vec<_>>();
        let presets = self.preset.iter().filter(|name| !name.is_empty()).collect();
        for (name, items) in [("protect", patterns), ("preset", presets)] {
            if !items.is_empty() {
                table.set(
                    name,
                    Origin::Flag,
                    Value::List(items.into_iter().cloned().map(Value::Text).collect()),
                );
            }
        }
    }
}

#[derive(Clone)]
struct Patterns(Vec<String>);

/// Splits the variable at commas, since it cannot be repeated. The flag is one pattern, commas and all.
#[derive(Clone)]
struct PatternsParser;

impl TypedValueParser for PatternsParser {
    type Value = Patterns;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        text: &OsStr,
    ) -> clap::error::Result<Patterns> {
        self.parse_ref_(command, arg, text, ValueSource::CommandLine)
    }

    fn parse_ref_(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        text: &OsStr,
        source: ValueSource,
    ) -> clap::error::Result<Patterns> {
        let text = StringValueParser::new().parse_ref(command, arg, text)?;
        Ok(Patterns(match source {
            ValueSource::EnvVariable => {
                text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect()
            }
            _ => vec![text],
        }))
    }
}
