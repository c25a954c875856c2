//! What another server's flag can mean here, and the reasons for which some have no effect.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// It is our flag of this name.
    Ours(&'static str),
    /// It is a switch that turns off our switch of this name.
    Opposite(&'static str),
    /// It is a switch that changes nothing here, for this reason.
    IdleSwitch(&'static str),
    /// It takes a value, and changes nothing here, for this reason.
    Idle(&'static str),
    /// It takes several values, and changes nothing here, for this reason.
    IdleList(&'static str),
    /// It takes a JSON object. These keys change nothing here, for this reason, and any other would change results.
    IdleKeys(&'static [&'static str], &'static str),
    /// It would change results. Only these values, which ask for what we do anyway, are accepted.
    Only(&'static [&'static str]),
    /// It would change results or access, whatever its values are.
    Refused,
    /// It is a switch that would change results or access if it were on.
    RefusedSwitch,
    /// It is `--quantization`, and a method that is not implemented is refused under the name that was typed.
    Quantization,
    /// It is `--api-key`, with commas between the keys.
    Keys,
    /// It is `--host`, where anything but an IP address or `localhost` means every interface.
    Hostname,
    /// It is `--host` and `--port`, written as `host:port`, or as `:port` for every interface.
    Address,
}

impl Meaning {
    /// The most values that may follow the flag. It is 0 for a switch.
    pub fn most_values(self) -> usize {
        match self {
            Self::IdleSwitch(_) | Self::Opposite(_) | Self::RefusedSwitch => 0,
            Self::Keys | Self::IdleList(_) | Self::Refused => usize::MAX,
            _ => 1,
        }
    }
}

/// The names of some flags, with white space between them, and what they all mean.
pub type Aliases = (&'static str, Meaning);

pub const ADAPTERS: &str = "an adapter is applied whole, in one way";
pub const ALWAYS: &str = "that is always on";
pub const CACHES: &str = "--max-batch-total-tokens and --feature-cache-bytes size the caches";
pub const GRAMMARS: &str = "there is one grammar engine";
pub const GRAPHS: &str = "kernels and graphs need no tuning";
pub const LOADING: &str = "weights are loaded in one way";
pub const LOG: &str = "the log and the metrics have no such setting";
pub const NATIVE: &str = "models run natively, and no code in a checkpoint is ever run";
pub const NO_SWAP: &str = "nothing is moved between a card and the host to make room";
pub const ONE_PROCESS: &str = "the server is one process";
pub const PICTURES: &str = "the processing of pictures needs no tuning";
pub const QUIET: &str = "requests' contents are never logged";
pub const REPLICAS: &str = "one replica runs, and only --tensor-parallel-size splits it";
pub const ROUTES: &str = "the HTTP server has no such setting";
pub const SCHEDULING: &str = "the scheduler needs no tuning";
pub const SHUTDOWN: &str = "running requests finish, until a second signal";
pub const SIZES: &str = "size settings are always accepted, within the limits";
pub const SPECULATION: &str = "speculative tokens need no draft model";
pub const TELEMETRY: &str = "nothing is sent anywhere";
