//! Builds the errors of fetching. None of them repeats the URL, which may hold a secret.

use super::address::PrivateAddress;
use crate::error::Error;

pub fn unfetchable(cause: impl ToString) -> Error {
    Error::Unfetchable(cause.to_string())
}

pub fn private_host() -> Error {
    forbidden("its host has a private address; name the host in --allowed-media-domains")
}

/// Gives only the innermost cause, since the outer ones repeat the URL.
pub fn describe(error: &reqwest::Error) -> Error {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    match causes.last() {
        Some(cause) if cause.is::<PrivateAddress>() => private_host(),
        Some(cause) => unfetchable(cause),
        None => unfetchable("the request failed"),
    }
}

pub fn forbidden(reason: &str) -> Error {
    Error::Forbidden(reason.to_owned())
}
