//! The protocols, one file or folder each.

pub(super) mod azure;
pub(super) mod bucket;
mod bucket_errors;
pub(super) mod cloud;
pub(super) mod gcs;
pub(super) mod hub;
mod ini;
pub(super) mod multipart;
mod object_list;
pub(super) mod s3;
pub(super) mod web;
