pub(crate) mod companions;
pub(crate) mod discover;
mod locate;
mod shard_set;
pub(crate) mod shards;
