//! Chooses each row's experts from the router's logits.

use tapetum_kernels::Tap;

use super::config::ExpertsConfig;

/// The rows that have chosen one expert.
#[derive(Clone, Default)]
pub struct Group {
    pub rows: Vec<u32>,
    /// For each of those, the row of the experts' outputs that takes its result.
    pub outputs: Vec<u32>,
}

pub struct Routing {
    /// There is one for each expert. The shared expert comes last, and has every row.
    pub groups: Vec<Group>,
    /// For each row in turn, its outputs with their weights. They are summed in this order, which depends on nothing
    /// but the row's own logits.
    pub taps: Vec<Tap>,
}

/// Returns the experts with the highest logits and their weights, the highest first. A tie goes to the lower index.
fn choose(logits: &[f32], config: &ExpertsConfig) -> Vec<(usize, f32)> {
    let higher_first = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
    let mut experts: Vec<usize> = (0..logits.len()).collect();
    experts.select_nth_unstable_by(config.chosen - 1, higher_first);
    experts.truncate(config.chosen);
    experts.sort_unstable_by(higher_first);

    let weight = |expert: usize| (logits[expert] - logits[experts[0]]).exp();
    let total: f32 = if config.normalizes_chosen {
        experts.iter().copied().map(weight).sum()
    } else {
        (0..logits.len()).map(weight).sum()
    };
    let weighted = |&expert: &usize| (expert, weight(expert) / total);
    experts.iter().map(weighted).collect()
}

impl Routing {
    /// A row of `logits` has one for each expert, and then that of the shared expert's gate if there is one.
    /// `scales` multiplies the weight of each expert but the shared one.
    pub fn new(logits: &[f32], config: &ExpertsConfig, scales: &[f32]) -> Self {
        let mut routing = Self {
            groups: vec![Group::default(); config.router_outputs()],
            taps: Vec::new(),
        };
        for (row, logits) in (0..).zip(logits.chunks(config.router_outputs())) {
            for (expert, weight) in choose(&logits[..config.count], config) {
                routing.add(row, expert, weight * scales[expert]);
            }
            if let Some(gate) = logits.get(config.count) {
                routing.add(row, config.count, 1.0 / (1.0 + (-gate).exp()));
            }
        }
        routing
    }

    fn add(&mut self, row: u32, expert: usize, weight: f32) {
        let output = self.taps.len() as u32;
        self.groups[expert].rows.push(row);
        self.groups[expert].outputs.push(output);
        self.taps.push(Tap {
            row: output,
            weight,
        });
    }
}
