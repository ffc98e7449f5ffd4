//! A Redis sidecar that rations cache misses, so that the database behind the cache stays up.
