//! The names of the keys that snowshed keeps in Redis, which clients never see listed.

use std::sync::LazyLock;

use redis_protocol::{redis_keyslot, types::REDIS_CLUSTER_SLOTS};

/// Every such name ends with this and four more characters.
pub const MARK: &str = "~snowshed~";

const FENCE_INFIX: &[u8] = b"~fence";

/// For each Cluster slot, four letters that hash to it.
static LETTERS_FOR_SLOT: LazyLock<Vec<[u8; 4]>> = LazyLock::new(|| {
    let mut table = vec![[0; 4]; REDIS_CLUSTER_SLOTS.into()];
    // The first miss waits for this table, so it must be quick to build. CRC16 is linear: a word's slot is
    // the XOR of what each of its letters contributes.
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|place| {
        let share = |letter| {
            redis_keyslot(&std::array::from_fn::<u8, 4, _>(|at| if at == place { letter } else { 0 }))
        };
        (b'a'..=b'z').map(|letter| (letter, usize::from(share(letter)))).collect::<Vec<_>>()
    });
    for (d, of_d) in &fourth {
        for (c, of_c) in &third {
            for (b, of_b) in &second {
                for (a, of_a) in &first {
                    table[of_a ^ of_b ^ of_c ^ of_d] = [*a, *b, *c, *d];
                }
            }
        }
    }
    table
});

/// Names a key's lease. The name starts with the key, to match its ACL pattern, and in a Cluster shares its
/// slot.
pub fn lease_name(key: &[u8], cluster: bool) -> Vec<u8> {
    name_beside(key, b"", cluster)
}

/// Replaces `name` with the [`lease_name`], for callers that need many.
#[inline]
pub fn write_lease_name(name: &mut Vec<u8>, key: &[u8], cluster: bool) {
    write_name_beside(name, key, b"", cluster);
}

/// Names the lease of a hash's field by a checksum, since the field's own bytes could make a hash tag. Two
/// fields that share a checksum only share a lease, never a value.
pub fn field_lease_name(key: &[u8], field: &[u8], cluster: bool) -> Vec<u8> {
    name_beside(key, format!("~{:08x}", crc32fast::hash(field)).as_bytes(), cluster)
}

/// Names the key that holds the number of a fenced key's last change.
pub fn mark_name(key: &[u8], cluster: bool) -> Vec<u8> {
    name_beside(key, FENCE_INFIX, cluster)
}

/// Names a key that normally does not exist, yet has this key's slot and matches its ACL pattern.
pub fn unused_name(key: &[u8]) -> Vec<u8> {
    lease_name(&lease_name(key, true), true)
}

/// Returns the key in a lease's name. For a field's lease, the field's checksum follows the key.
pub fn leased_key(name: &[u8]) -> Option<&[u8]> {
    let (start, kind) = name.split_last_chunk::<4>()?;
    start
        .strip_suffix(MARK.as_bytes())
        .filter(|key| !key.ends_with(FENCE_INFIX) && !matches!(kind, b"time" | b"meta"))
}

fn name_beside(key: &[u8], infix: &[u8], cluster: bool) -> Vec<u8> {
    let mut name = Vec::with_capacity(key.len() + infix.len() + MARK.len() + 4);
    write_name_beside(&mut name, key, infix, cluster);
    name
}

#[inline]
fn write_name_beside(name: &mut Vec<u8>, key: &[u8], infix: &[u8], cluster: bool) {
    name.clear();
    [key, infix, MARK.as_bytes()].iter().for_each(|part| name.extend_from_slice(part));
    if !cluster {
        return name.extend_from_slice(b"fill");
    }
    // CRC16 is linear, so four letters that hash to the difference between the two slots move the name into
    // the key's slot.
    name.extend_from_slice(&[0; 4]);
    let difference = redis_keyslot(name) ^ redis_keyslot(key);
    name.truncate(name.len() - 4);
    name.extend_from_slice(&LETTERS_FOR_SLOT[usize::from(difference)]);
}

/// Names the key that says when a key in a rule's `invalidated_by` last changed.
pub fn change_name(key: &[u8]) -> Vec<u8> {
    [key, MARK.as_bytes(), b"time"].concat()
}

/// Names a key that the whole fleet shares.
pub fn fleet_name(purpose: &str) -> String {
    format!("snowshed:{purpose}{MARK}meta")
}

/// The keys of a rule's budget, or of the budget of all rules. They share a Cluster slot.
pub fn budget_names(rule: Option<&str>) -> [String; 4] {
    let tag = rule.map_or("budget".into(), |rule| format!("budget:{rule}"));
    ["state", "permits", "queue", "members"].map(|part| fleet_name(&format!("{{{tag}}}:{part}")))
}

pub fn is_own(key: &[u8]) -> bool {
    key.split_last_chunk::<4>().is_some_and(|(start, _)| start.ends_with(MARK.as_bytes()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_lease_shares_its_keys_prefix_and_slot(key in "[a-c{}:]{0,12}") {
            let name = lease_name(key.as_bytes(), true);
            prop_assert!(name.starts_with(key.as_bytes()) && is_own(&name) && !is_own(key.as_bytes()));
            let of_field = field_lease_name(key.as_bytes(), b"{f}", true);
            prop_assert_eq!([name, of_field].map(|it| redis_keyslot(&it)), [redis_keyslot(key.as_bytes()); 2]);
        }
    }

    #[test]
    fn every_slot_is_steered_to_by_the_letters_that_released_sidecars_choose() {
        let mut table = vec![[0; 4]; 1 << 14];
        for number in 0..26_u32.pow(4) {
            let letters = [0, 1, 2, 3].map(|place| b'a' + (number / 26_u32.pow(place) % 26) as u8);
            table[usize::from(redis_keyslot(&letters))] = letters;
        }
        assert!(*LETTERS_FOR_SLOT == table && !table.contains(&[0; 4]));
    }
}
