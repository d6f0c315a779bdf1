//! An output in a bucket or on the Hub. Every file is sent where no reader sees it, and then all are
//! published.

mod bucket;
mod hub;
mod marker;
mod neighbours;
mod occupant;
mod parts;
mod publishing;
mod reader;
mod replacement;
mod senders;
mod sink;
mod uploader;

pub(crate) use self::occupant::Occupant;
#[cfg(test)]
pub(crate) use self::parts::sent_in_parts;
pub(crate) use self::replacement::Replacement;
pub(crate) use self::sink::{RemoteSink, Shard, bytes_to_send, check_size, key_of};
