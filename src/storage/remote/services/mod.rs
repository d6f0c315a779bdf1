//! The protocols, one file or folder each.

pub(super) mod azure;
pub(super) mod bucket;
pub(super) mod gcs;
pub(super) mod hub;
mod ini;
mod object_list;
pub(super) mod s3;
pub(super) mod web;
