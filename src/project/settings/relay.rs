//! The table `[relay]`. Every build reads it, since any of them may send to a role elsewhere.

use serde::Deserialize;
use toml::Spanned;

use super::parser::{Parser, PoolsTable};
use crate::handoff::RoleName;
use crate::project::BadLine;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelaySettings {
    pub url: String,
    /// It is safe in the name of a stream, and in a subject.
    pub swarm: String,
    pub git_remote: String,
    /// The roles as they are listed, and then the rest of each pool that one of them is or is in.
    pub addresses: Vec<RoleName>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RelayTable {
    url: Spanned<String>,
    swarm: Spanned<String>,
    roles: Spanned<Vec<Spanned<RoleName>>>,
    git_remote: Option<Spanned<String>>,
}

impl RelayTable {
    pub fn read(&self, parser: &Parser, pools: &PoolsTable) -> Result<RelaySettings, BadLine> {
        let is_a_token = |name: &String| {
            (1..=64).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let is_no_option =
            |remote: &String| !(remote.is_empty() || remote.starts_with('-') || remote.contains(char::is_control));
        let remote = |remote| parser.require(remote, is_no_option, "git_remote must name a remote, such as \"origin\"");
        Ok(RelaySettings {
            url: parser.check(&self.url, |url| checked_url(url.trim()))?,
            swarm: parser.require(
                &self.swarm,
                is_a_token,
                "swarm must be 1 to 64 ASCII letters, digits, `-` and `_`",
            )?,
            git_remote: self.git_remote.as_ref().map_or(Ok("origin".to_owned()), remote)?,
            addresses: self.addresses(parser, pools)?,
        })
    }

    fn addresses(&self, parser: &Parser, pools: &PoolsTable) -> Result<Vec<RoleName>, BadLine> {
        parser.require(&self.roles, |roles| !roles.is_empty(), "roles must list the roles of every machine")?;
        let listed = self.roles.get_ref();
        let whole_pools = pools.iter().map(|(pool, members)| [pool].into_iter().chain(members));
        let shared_pools = whole_pools.filter(|names| names.clone().any(|name| listed.contains(name)));
        let mut addresses: Vec<RoleName> = Vec::new();
        for name in listed.iter().chain(shared_pools.flatten()) {
            let name = parser.check(name, |name| {
                let mut known =
                    parser.roles.into_iter().flatten().chain(pools.keys().map(Spanned::get_ref)).chain(&addresses);
                match known.find(|other| other.is_like(name) && *other != name) {
                    _ if name.is_special() => Err(format!("{name} is no role; leave it out")),
                    Some(other) => Err(format!("{name} and {other} differ only in letter case; spell them alike")),
                    None => Ok(name.clone()),
                }
            })?;
            addresses.extend((!addresses.contains(&name)).then_some(name));
        }
        Ok(addresses)
    }
}

fn checked_url(url: &str) -> Result<String, String> {
    match url.split_once("://") {
        _ if url.contains('@') => {
            Err("keep secrets out of the url; set NATS_TOKEN, or NATS_USER and NATS_PASSWORD".to_owned())
        }
        Some(("nats" | "tls", host))
            if !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || c.is_control()) =>
        {
            Ok(url.to_owned())
        }
        _ => Err("url must be like \"nats://HOST:4222\" or \"tls://HOST:4222\"".to_owned()),
    }
}
