//! The environment variables that NATS's own command line reads.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;

use async_nats::ConnectOptions;

use super::Error;
use super::error::Result;

/// No program that the relay starts needs these.
pub(super) const SECRETS: [&str; 3] = ["NATS_TOKEN", "NATS_USER", "NATS_PASSWORD"];

pub(super) fn from_environment() -> Result<ConnectOptions> {
    let [token, user, password] = SECRETS.map(value_of);
    let mut options = match (user?, password?, token?) {
        (Some(user), Some(password), _) => ConnectOptions::with_user_and_password(user, password),
        (None, Some(_), _) => return Err(bad("NATS_PASSWORD", "NATS_USER is not set")),
        // For NATS's tools, a user with no password is a token.
        (_, None, Some(token)) | (Some(token), None, None) => ConnectOptions::with_token(token),
        (None, None, None) => ConnectOptions::new(),
    };
    if let Some((_, text)) = file_in("NATS_CREDS")? {
        options = options.credentials(&text).map_err(|error| bad("NATS_CREDS", error))?;
    }
    if let Some((_, seed)) = file_in("NATS_NKEY")? {
        options = options.nkey(seed.trim().to_owned());
    }
    if let Some((authority, _)) = file_in("NATS_CA")? {
        options = options.add_root_certificates(authority).require_tls(true);
    }
    match (file_in("NATS_CERT")?, file_in("NATS_KEY")?) {
        (Some((certificate, _)), Some((key, _))) => {
            Ok(options.add_client_certificate(certificate, key).require_tls(true))
        }
        (Some(_), None) => Err(bad("NATS_CERT", "NATS_KEY is not set")),
        (None, Some(_)) => Err(bad("NATS_KEY", "NATS_CERT is not set")),
        (None, None) => Ok(options),
    }
}

fn value_of(variable: &'static str) -> Result<Option<String>> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    value.map(|value| value.into_string().map_err(|_| bad(variable, "it is not UTF-8"))).transpose()
}

/// The error does not repeat the value, in case someone has put the secret itself there.
fn file_in(variable: &'static str) -> Result<Option<(PathBuf, String)>> {
    let Some(path) = value_of(variable)? else { return Ok(None) };
    let text =
        fs::read_to_string(&path).map_err(|error| bad(variable, format_args!("it must name a file: {error}")))?;
    Ok(Some((path.into(), text)))
}

fn bad(variable: &'static str, cause: impl Display) -> Error {
    Error::BadVariable { variable, cause: cause.to_string() }
}
