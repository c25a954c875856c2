//! Work for a card, as plain data. Equal lists of commands can share a captured graph.

use super::libraries::{Address, NULL};
use crate::DType;

/// A pointer to activations on a card, with their type.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Values {
    pub address: Address,
    /// Whether they are bf16, and not f32.
    pub is_bf16: bool,
}

impl Values {
    pub const NULL: Self = Self {
        address: NULL,
        is_bf16: false,
    };

    pub fn is_null(self) -> bool {
        self.address == NULL
    }

    pub fn dtype(self) -> DType {
        if self.is_bf16 {
            DType::Bf16
        } else {
            DType::F32
        }
    }

    /// The values after the first `count`. Null stays null.
    pub fn skip(self, count: usize) -> Self {
        if self.is_null() {
            return self;
        }
        let skipped = count * self.dtype().bytes();
        Self {
            address: self.address + skipped as u64,
            ..self
        }
    }
}

/// Kernels that are compiled together. A model needs only a few.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Module {
    General,
    /// Attention on the tensor cores, for heads that are padded to this size.
    Flash(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub module: Module,
    pub name: &'static str,
}

impl From<&'static str> for Kernel {
    fn from(name: &'static str) -> Self {
        Self {
            module: Module::General,
            name,
        }
    }
}

#[derive(PartialEq)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub threads: usize,
    /// Each argument is in the low bytes of its word.
    pub arguments: Vec<u64>,
}

/// `out[rows, outputs] (+)= inputs[rows, terms] * transpose(weights[outputs, terms]) + bias`, all
/// row-major.
#[derive(Clone, Copy, PartialEq)]
pub struct Product {
    /// The type of the inputs and the weights.
    pub dtype: DType,
    pub inputs: Address,
    pub weights: Address,
    /// The bias is null, or has the same type as `out`.
    pub bias: Values,
    pub out: Values,
    pub rows: usize,
    pub terms: usize,
    pub outputs: usize,
    pub out_stride: usize,
    pub add: bool,
}

#[derive(PartialEq)]
pub enum Command {
    Launch(Launch),
    Product(Product),
    AllReduce {
        values: Values,
        count: usize,
    },
    Copy {
        from: Address,
        to: Address,
        bytes: usize,
    },
    Zero {
        to: Address,
        bytes: usize,
    },
}

/// Bytes on their way to a card.
pub struct Upload {
    pub to: Address,
    pub bytes: Vec<u8>,
}

pub struct Program {
    /// The uploads come before the commands.
    pub uploads: Vec<Upload>,
    pub commands: Vec<Command>,
}

/// A value that can be passed to a kernel.
pub trait Argument {
    fn word(self) -> u64;
}

macro_rules! arguments {
    ($($type:ty: |$value:ident| $word:expr;)*) => {$(
        impl Argument for $type {
            fn word(self) -> u64 {
                let $value = self;
                $word
            }
        }
    )*};
}

arguments! {
    u64: |address| address;
    usize: |count| count as u64;
    bool: |flag| flag.into();
    f32: |value| value.to_bits().into();
    // The lowest bit of the address says that the values are bf16.
    Values: |values| values.address | u64::from(values.is_bf16 && !values.is_null());
}

/// The words of a kernel's arguments.
macro_rules! words {
    ($($argument:expr),* $(,)?) => { vec![$($crate::cuda::program::Argument::word($argument)),*] };
}
pub(crate) use words;
