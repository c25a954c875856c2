//! The CPUs that this process may use, and the memory node and the core of each.

/// One CPU as the system counts them, which is one hardware thread. They sort by node and core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub node: usize,
    /// The number of the first CPU of its core.
    pub core: usize,
    pub cpu: usize,
}

/// Reads a list such as `0-3,8`. Returns `None` if it is not one.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in text.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(numbers)
}

/// Returns the places of the `allowed` CPUs, sorted. `read` gives the text of a file under
/// `/sys/devices/system`. Where the system does not say, there is one node, and each CPU is a core.
pub fn places(allowed: &[usize], read: impl Fn(&str) -> Option<String>) -> Vec<Place> {
    let list = |path: &str| {
        read(path)
            .and_then(|text| parse_list(&text))
            .unwrap_or_default()
    };
    let with_cpus = |node| (node, list(&format!("node/node{node}/cpulist")));
    let nodes: Vec<_> = list("node/online").into_iter().map(with_cpus).collect();
    let place = |&cpu: &usize| {
        let siblings = list(&format!("cpu/cpu{cpu}/topology/thread_siblings_list"));
        let node = nodes.iter().find(|(_, cpus)| cpus.contains(&cpu));
        Place {
            node: node.map_or(0, |&(node, _)| node),
            core: siblings.first().copied().unwrap_or(cpu),
            cpu,
        }
    };
    let mut places: Vec<_> = allowed.iter().map(place).collect();
    places.sort_unstable();
    places
}
