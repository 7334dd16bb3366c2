//! The HTTP client. It is version 2 of `ureq`, since version 3 can limit the time of a whole download, but not of a silence in it.

use std::env;

/// The beginning of a client for `url`, which trusts the system's certificates and follows the usual proxy variables. It still needs
/// its time limits.
pub fn client_for(url: &str) -> ureq::AgentBuilder {
    ureq::builder().try_proxy_from_env(!bypasses_proxy(url)).user_agent(concat!("hexrock/", env!("CARGO_PKG_VERSION")))
}

/// Whether `no_proxy`, or else `NO_PROXY`, lists the host of `url`, a domain above it, or `*`. `ureq` does not look
/// there. A URL that cannot be parsed gets no proxy either.
fn bypasses_proxy(url: &str) -> bool {
    let Ok(parsed) = ureq::get(url).request_url() else { return true };
    let setting = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let list = setting("no_proxy").or_else(|| setting("NO_PROXY")).unwrap_or_default();
    let mut entries = list.split(',').map(|entry| entry.trim().trim_start_matches('.'));
    // With a dot before both, only whole labels match.
    entries.any(|entry| entry == "*" || format!(".{}", parsed.host()).ends_with(&format!(".{entry}")))
}
