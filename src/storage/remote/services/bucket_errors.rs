//! What an object store's errors mean, and what to do about each.

use http::StatusCode;
use serde::Deserialize;

use super::cloud::{Cloud, parse_xml};
use crate::error::{Error, Kind};
use crate::storage::remote::reply::{Reply, TRY_LATER, failure, overtaken};
use crate::storage::remote::retry::AttemptError;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ErrorBody {
    code: String,
    region: Option<String>,
}

fn is_word(text: &str) -> bool {
    text.len() < 60 && text.chars().all(|each| each.is_ascii_alphanumeric() || each == '-')
}

/// Turns an error reply into an error with a hint, and switches region if the reply names another.
/// `asked` is the region that the request was made for.
pub(super) fn refusal<C: Cloud>(
    cloud: &C,
    reply: Reply,
    asked: Option<String>,
    access: Access,
) -> AttemptError {
    let status = reply.status();
    let named = reply.header("x-amz-bucket-region").map(str::to_owned);
    let AttemptError::Permanent(error) = reply.refusal() else { return reply.refusal() };
    let error_body = reply.into_bytes().ok().and_then(|xml| parse_xml::<ErrorBody>(&xml));
    let ErrorBody { code, region } = error_body.unwrap_or_default();
    let code = if is_word(&code) { &code } else { "" };
    let message = if code.is_empty() { error.to_string() } else { format!("{error} ({code})") };
    let region = named.or(region).filter(|it| is_word(it) && [301, 400].contains(&status.as_u16()));
    if let Some((region, _)) = region.zip(asked).filter(|(region, asked)| region != asked) {
        cloud.move_to(&region);
        return AttemptError::Transient(failure(message).with_hint("set AWS_REGION"));
    }
    let error = Error::new(error.kind, message);
    let of_writing = (access == Access::Write).then(|| of_writing(&error, code, status));
    let known = of_writing.flatten().or_else(|| of_code(cloud, &error, code));
    known.unwrap_or_else(|| of_status(cloud, error, status, access).into())
}

/// The error in the body of a successful reply. S3 sends its status before it starts long work.
pub(super) fn hidden_error<C: Cloud>(cloud: &C, origin: &str, xml: &[u8]) -> Option<AttemptError> {
    let ErrorBody { code, .. } = parse_xml(xml)?;
    let code = if is_word(&code) { &code } else { "" };
    let error = failure(format!("{origin} answered with an error ({code})"));
    let known = of_writing(&error, code, StatusCode::OK).or_else(|| of_code(cloud, &error, code));
    Some(known.unwrap_or(AttemptError::Transient(error.with_hint(TRY_LATER))))
}

fn of_writing(error: &Error, code: &str, status: StatusCode) -> Option<AttemptError> {
    Some(match (code, status.as_u16()) {
        ("BadDigest" | "IncompleteBody" | "InvalidDigest" | "Md5Mismatch", _)
        // Azurite's answer to a wrong checksum.
        | ("InvalidOperation", 400) => AttemptError::Transient(
            error.clone().with_hint("the data is damaged on its way: check your network and any proxy"),
        ),
        ("OperationAborted", _) => AttemptError::Transient(error.clone().with_hint(TRY_LATER)),
        (
            "BlobAlreadyExists" | "ConditionalRequestConflict" | "InvalidBlockList" | "NoSuchUpload"
            | "PreconditionFailed",
            _,
        )
        | (_, 412) => overtaken().during(error).into(),
        ("InvalidBlobOrBlock", _) => error
            .clone()
            .with_hint("another program has left blocks under that name: delete the blob, or choose another name")
            .into(),
        ("NotImplemented", _) | (_, 501) => Error::new(Kind::Os(libc::ENOTSUP), error.to_string())
            .with_hint("check that the endpoint is that of a store with uploads in parts")
            .into(),
        _ => return None,
    })
}

fn of_code<C: Cloud>(cloud: &C, error: &Error, code: &str) -> Option<AttemptError> {
    let message = error.to_string();
    let denied = Error::new(Kind::Os(libc::EACCES), &message);
    Some(match code {
        "RequestTimeout" => AttemptError::Transient(failure(message).with_hint("try again")),
        "AuthorizationHeaderMalformed" | "PermanentRedirect" => {
            failure(message).with_hint("set AWS_REGION to the bucket's region").into()
        }
        "InvalidAccessKeyId"
        | "SignatureDoesNotMatch"
        | "InvalidToken"
        | "AuthenticationFailed" => {
            cloud.forget_credentials();
            denied
                .with_hint(format!("your credentials are wrong or out of date: {}", C::LOG_IN))
                .into()
        }
        "ExpiredToken" | "TokenRefreshRequired" => {
            cloud.forget_credentials();
            AttemptError::Transient(denied.with_hint(format!("they have expired: {}", C::LOG_IN)))
        }
        "RequestTimeTooSkewed" => denied.with_hint("set this machine's clock").into(),
        "InvalidObjectState" | "BlobArchived" => {
            failure(message).with_hint("it is archived: restore it first").into()
        }
        "NoSuchBucket" | "ContainerNotFound" => Error::new(Kind::Os(libc::ENOENT), message)
            .with_hint("check the bucket's name, and the endpoint")
            .into(),
        _ => return None,
    })
}

fn of_status<C: Cloud>(cloud: &C, error: Error, status: StatusCode, access: Access) -> Error {
    let denied = Error::new(Kind::Os(libc::EACCES), error.to_string());
    if error.kind == denied.kind && cloud.has_credentials() {
        cloud.forget_credentials();
        return match access {
            Access::Read => denied
                .with_hint("check the path, and that your credentials may read and list it")
                .and_hint("a public bucket may need --anonymous"),
            Access::Write => denied.with_hint(
                "check that your credentials may write there; a folder also needs list, read and delete",
            ),
        };
    }
    if status.is_client_error() && status != 404 && !cloud.has_credentials() {
        return denied.with_hint(format!("no credentials were sent: {}", C::LOG_IN));
    }
    error.with_hint("check the path")
}
