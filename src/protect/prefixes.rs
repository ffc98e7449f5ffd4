//! A radix tree that narrows many patterns down to those whose literal prefix a key starts with.

use std::{collections::BTreeMap, iter};

#[derive(Debug)]
pub struct PrefixTree<T> {
    /// The bytes that lead here from the parent.
    edge: Box<[u8]>,
    values: Vec<T>,
    /// The first byte of each child's edge.
    forks: Vec<u8>,
    children: Vec<Self>,
}

impl<T> PrefixTree<T> {
    pub fn new(entries: Vec<(&[u8], T)>) -> Self {
        let first = entries.first().map_or(&[][..], |(prefix, _)| prefix);
        let common = |other: &[u8]| iter::zip(first, other).take_while(|(a, b)| a == b).count();
        let shared = entries.iter().map(|(prefix, _)| common(prefix)).min().unwrap_or(0);
        let mut values = Vec::new();
        let mut groups = BTreeMap::<u8, Vec<_>>::new();
        for (prefix, value) in entries {
            match prefix.get(shared) {
                Some(fork) => groups.entry(*fork).or_default().push((&prefix[shared..], value)),
                None => values.push(value),
            }
        }
        let (forks, children) = groups.into_iter().map(|(fork, group)| (fork, Self::new(group))).unzip();
        Self { edge: first[..shared].into(), values, forks, children }
    }

    /// The values of each prefix of `key`, shortest prefix first, each list in its original order.
    #[inline]
    pub fn along<'t>(&'t self, mut key: &[u8]) -> impl Iterator<Item = &'t [T]> {
        let mut next = Some(self);
        iter::from_fn(move || {
            let node = next.take()?;
            // Edges are a few bytes long: a loop beats a call to memcmp.
            let (start, rest) = key.split_at_checked(node.edge.len())?;
            if !iter::zip(start, &node.edge).all(|(a, b)| a == b) {
                return None;
            }
            key = rest;
            let fork = rest.first().and_then(|byte| node.forks.iter().position(|fork| fork == byte));
            next = fork.map(|fork| &node.children[fork]);
            Some(&node.values[..])
        })
    }
}

impl<T> Default for PrefixTree<T> {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}
