//! What a mixture of experts takes. Each row goes through a few of many gated MLPs, which a
//! router's logits choose.

use super::arguments::Activation;
use crate::blocks::Blocks;
use crate::handles::{Matrix, Storage, Weights};

/// The most experts that a router chooses among.
pub const MAX_EXPERTS: usize = 1024;

/// One layer of every expert, packed so that the device can pick among them on its own.
pub struct Stack {
    pub(crate) layers: Vec<Weights>,
    pub(crate) storage: Storage,
}

impl Stack {
    /// Makes the stack of a backend that needs nothing beside the layers.
    pub(crate) fn plain(layers: Vec<Weights>) -> Self {
        Self {
            layers,
            storage: Storage::new(()),
        }
    }
}

/// How a row's logits choose its experts and weigh them.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// The number of experts to choose among.
    pub count: usize,
    /// Each row takes this many, those with the highest logits. A tie goes to the lower index.
    pub chosen: usize,
    /// Whether the softmax that weighs them is taken over the chosen experts alone.
    pub normalizes_chosen: bool,
    /// Whether every row also takes one more expert, which comes last. Its weight is the sigmoid of
    /// its logit.
    pub has_shared: bool,
}

impl Router {
    /// The number of logits in a row, and of layers in a stack.
    pub fn experts(&self) -> usize {
        self.count + usize::from(self.has_shared)
    }

    /// How many experts each row goes through. A *route* is one row's way through one of them.
    pub fn routes_per_row(&self) -> usize {
        self.chosen + usize::from(self.has_shared)
    }
}

pub struct Mixture {
    pub router: Router,
    /// `[1, router.count]`. Each multiplies its expert's weight.
    pub scales: Matrix,
    /// These layers are gated.
    pub up: Stack,
    pub down: Stack,
    pub activation: Activation,
}

/// The matrices that a mixture works in. Each needs a row for every route.
pub struct MixtureSpace<'a> {
    /// Its rows take [`Mixture::hidden_stride`] values for the widest expert.
    pub hidden: &'a mut Matrix,
    /// Its rows are as wide as the input's.
    pub outputs: &'a mut Matrix,
}

impl Mixture {
    /// The values that a route takes for a hidden layer of `width`.
    pub fn hidden_stride(width: usize) -> usize {
        width.next_multiple_of(Blocks::MIN_SIZE)
    }

    /// The multiply-adds for one row, which count only the experts that it goes through.
    pub fn cost(&self) -> usize {
        let cost = |expert: usize| self.up.layers[expert].cost() + self.down.layers[expert].cost();
        let shared = (self.router.count..self.router.experts()).map(cost);
        self.router.chosen * cost(0) + shared.sum::<usize>()
    }

    /// Checks the shapes, and sets those of the workspace and the output.
    pub(crate) fn shape_output(
        &self,
        input: &Matrix,
        logits: &Matrix,
        space: &mut MixtureSpace<'_>,
        out: &mut Matrix,
    ) {
        let router = self.router;
        let width = input.width();
        assert!((1..=router.count).contains(&router.chosen) && router.count <= MAX_EXPERTS);
        assert!(logits.rows() == input.rows() && logits.width() == router.experts());
        assert_eq!(self.scales.width(), router.count);
        assert_eq!(self.up.layers.len(), router.experts());
        assert_eq!(self.down.layers.len(), router.experts());

        let mut widest = 0;
        for (up, down) in self.up.layers.iter().zip(&self.down.layers) {
            assert!(up.gated && up.inputs == width && up.outputs == down.inputs);
            assert!(!down.gated && down.outputs == width);
            widest = widest.max(up.outputs);
        }
        let routes = input.rows() * router.routes_per_row();
        space.hidden.reshape(routes, Self::hidden_stride(widest));
        space.outputs.reshape(routes, width);
        out.reshape(input.rows(), width);
    }
}
