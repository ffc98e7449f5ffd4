//! Writes the reply to a read that missed.

use super::{
    Cache, Context,
    lookup::{Found, Item},
};
use crate::{
    command::{Class, Command},
    resp::encode,
};

/// What a miss gets instead of a nil.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Substitute {
    Stale,
    Fallback,
    /// The application's "not found" marker.
    Marker,
    Error(&'static str),
}

pub(super) fn compose(
    cache: &Cache,
    command: &Command,
    items: &[Item],
    substitute: impl Fn(&Item) -> Option<Substitute>,
    context: &Context,
) -> Vec<u8> {
    let mut out = Vec::new();
    for item in items {
        if let (Some(Substitute::Error(why)), Some(rule)) = (substitute(item), item.rule) {
            items.iter().for_each(|item| cache.telemetry.see_failed_read(context.db, item.key, item.rule));
            return encode::error_reply(format_args!("ERR snowshed: rule {:?} {why}", rule.name));
        }
    }
    if command.class == Class::MGet {
        encode::array(&mut out, items.len());
    }
    for item in items {
        match (substitute(item), item.missed_under()) {
            (Some(substitute), Some(rule)) => {
                cache.telemetry.see_read(context.db, item.key, item.rule, substitute == Substitute::Fallback);
                rule.counters().origin_calls_saved.add_one();
                match (substitute, item.found) {
                    (Substitute::Stale, Found::Stale(value, _)) => {
                        rule.counters().stale_served.add_one();
                        encode::bulk(&mut out, value);
                    }
                    (Substitute::Marker, _) => {
                        rule.counters().refusals.add_one();
                        encode::bulk(&mut out, rule.marker());
                    }
                    _ => {
                        rule.counters().fallbacks_served.add_one();
                        encode::bulk(&mut out, rule.fallback.as_deref().unwrap_or_default());
                    }
                }
            }
            (_, missed_under) => {
                if let Some(rule) = missed_under {
                    rule.counters().fills_awaited.add_one();
                }
                cache.write_item(item, context, &mut out);
            }
        }
    }
    out
}
