//! Chooses the environment variables that a launch reads, and gives their entries.
//!
//! The dialect decides whose general variables are read. It never decides who may call the server: the access settings
//! of the server that was launched apply in either dialect.

use std::net::IpAddr;

use clap::Command;

use super::aliases::{self, LOCALAI_VARIABLES, TGI};
use super::entry::Entry;
use super::environment::variable;
use super::launch::Launch;
use super::values;

/// Our flags that say who may call the server, and that TGI has a name for.
const ACCESS_FLAGS: [&str; 2] = ["api-key", "allowed-origins"];

/// A later entry overrides an earlier one. `localai_access` has the entries of LocalAI's access variables.
pub fn read(command: &Command, launch: &Launch, localai_access: Vec<Entry>) -> Vec<Entry> {
    let mut entries = own_variables(command);
    entries.extend(localai_access);
    entries.extend(entry("VLLM_", "api-key"));
    entries.extend(tgi_variables(launch));
    entries.extend(localai_variables(launch));
    entries.extend(entry("LOCALAI_", "api-keys"));
    entries
}

/// Reads the variable that has a flag's name in capitals, after `prefix`.
fn entry(prefix: &str, flag: &str) -> Option<Entry> {
    let name = format!("{prefix}{}", flag.to_uppercase().replace('-', "_"));
    Some(Entry::new(flag, &name, variable(&name)?))
}

/// Reads the variables that our flags declare with `env`.
fn own_variables(command: &Command) -> Vec<Entry> {
    let declared = |flag: &clap::Arg| {
        let name = flag.get_env()?.to_str()?;
        Some(Entry::new(flag.get_long()?, name, variable(name)?))
    };
    command.get_arguments().filter_map(declared).collect()
}

fn tgi_variables(launch: &Launch) -> Vec<Entry> {
    let is_read = |entry: &Entry| match entry.name.as_str() {
        "model-id" => launch.has_tgi_dialect && !launch.has_model,
        // `API_KEY` is LocalAI's variable too, and there it holds a list.
        "api-key" if launch.is_localai && !launch.is_tgi => false,
        _ if launch.has_tgi_dialect => true,
        // Another setting, such as a container image's `TAPETUM_HOST`, could open a server that TGI kept local.
        "hostname" => launch.is_tgi && is_loopback(entry.value()),
        name => launch.is_tgi && ACCESS_FLAGS.contains(&aliases::our_name(name)),
    };
    aliases::each(TGI)
        .filter_map(|(flag, _)| entry("", flag))
        .filter(is_read)
        .collect()
}

fn localai_variables(launch: &Launch) -> Vec<Entry> {
    if !launch.is_localai || launch.has_model {
        return Vec::new();
    }
    if launch.has_tgi_dialect {
        return localai_loopback_host().into_iter().collect();
    }
    LOCALAI_VARIABLES
        .iter()
        .flat_map(|flag| [entry("", flag), entry("LOCALAI_", flag)])
        .flatten()
        .collect()
}

/// The host in LocalAI's `ADDRESS`, if it keeps the server local. TGI's `HOSTNAME` would otherwise open it.
fn localai_loopback_host() -> Option<Entry> {
    let address = entry("LOCALAI_", "address").or_else(|| entry("", "address"))?;
    let (host, _) = values::host_and_port(address.value())?;
    is_loopback(host).then(|| Entry::new("host", &address.origin, host.to_owned()))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
