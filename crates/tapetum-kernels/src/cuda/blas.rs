//! Dense products, by cuBLASLt.
//!
//! It is column-major, so to it a [`Product`] is `out' = transpose(weights') * inputs'`.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;

use super::libraries::{Address, Blas, Handle, Heuristic, returned};
use super::program::{Product, Values};
use crate::{DType, Error};

const COMPUTE_32F: c_int = 68;
const DESC_TRANSA: c_int = 3;
const DESC_EPILOGUE: c_int = 7;
const DESC_BIAS_POINTER: c_int = 8;
const OP_T: c_int = 1;
const EPILOGUE_BIAS: u32 = 4;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
/// Those of B, C and D follow.
const PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
/// The parts of a split sum are joined in f32, and not in the type of the output.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;
const STATUS_NOT_SUPPORTED: c_int = 15;
/// Each number of rows has its own plans, so they are all dropped when there are this many.
const MAX_PLANS: usize = 4096;

/// `cudaDataType`
fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::Bf16 => 14,
    }
}

/// The largest power of two, up to 256, that divides all these numbers of bytes.
fn alignment(address: Address, stride: usize) -> u32 {
    1 << (address | stride as u64 | 256).trailing_zeros()
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    /// Rows, terms, outputs, and the stride of the outputs.
    sizes: [usize; 4],
    /// Of the operands and of the outputs.
    dtypes: [DType; 2],
    /// Of the weights, the inputs and the outputs.
    alignments: [u32; 3],
    bias_alignment: Option<u32>,
}

impl Shape {
    fn of(product: &Product) -> Self {
        let Product {
            dtype,
            inputs,
            weights,
            bias,
            out,
            rows,
            terms,
            outputs,
            out_stride,
            ..
        } = *product;
        Self {
            sizes: [rows, terms, outputs, out_stride],
            dtypes: [dtype, out.dtype()],
            alignments: [
                alignment(weights, terms * dtype.bytes()),
                alignment(inputs, terms * dtype.bytes()),
                alignment(out.address, out_stride * out.dtype().bytes()),
            ],
            bias_alignment: (bias.address != 0).then(|| alignment(bias.address, 0)),
        }
    }
}

struct Plan {
    description: Handle,
    /// Of the weights, the inputs and the outputs.
    layouts: [Handle; 3],
    /// `None` if cuBLASLt offers none.
    algorithm: Option<[u64; 8]>,
}

pub struct Multiplier {
    blas: Arc<Blas>,
    handle: Handle,
    workspace: Address,
    workspace_bytes: usize,
    plans: HashMap<Shape, Plan>,
}

// SAFETY, for every block below: the handles are this multiplier's own, and each attribute has the
// size of its type.
impl Multiplier {
    pub fn new(blas: Arc<Blas>, workspace: Address, workspace_bytes: usize) -> Result<Self, Error> {
        let handle = returned(Handle::NULL, |it| unsafe { blas.cublasLtCreate(it) })?;
        Ok(Self {
            blas,
            handle,
            workspace,
            workspace_bytes,
            plans: HashMap::new(),
        })
    }

    fn describe<T>(&self, description: Handle, attribute: c_int, value: T) -> Result<(), Error> {
        let pointer = (&raw const value).cast();
        unsafe {
            self.blas.cublasLtMatmulDescSetAttribute(
                description,
                attribute,
                pointer,
                size_of::<T>(),
            )
        }
    }

    fn prefer<T>(&self, preference: Handle, attribute: c_int, value: T) -> Result<(), Error> {
        let pointer = (&raw const value).cast();
        unsafe {
            self.blas.cublasLtMatmulPreferenceSetAttribute(
                preference,
                attribute,
                pointer,
                size_of::<T>(),
            )
        }
    }

    fn plan(&self, shape: Shape, bias: Values) -> Result<Plan, Error> {
        let blas = &self.blas;
        let [rows, terms, outputs, out_stride] = shape.sizes;
        let scale_type = data_type(DType::F32);
        let description = returned(Handle::NULL, |it| unsafe {
            blas.cublasLtMatmulDescCreate(it, COMPUTE_32F, scale_type)
        })?;
        self.describe(description, DESC_TRANSA, OP_T)?;
        if bias.address != 0 {
            self.describe(description, DESC_EPILOGUE, EPILOGUE_BIAS)?;
            self.describe(description, DESC_BIAS_POINTER, bias.address)?;
        }
        let layout = |dtype, rows: usize, columns: usize, stride: usize| {
            returned(Handle::NULL, |it| unsafe {
                blas.cublasLtMatrixLayoutCreate(
                    it,
                    data_type(dtype),
                    rows as u64,
                    columns as u64,
                    stride as i64,
                )
            })
        };
        let a = layout(shape.dtypes[0], terms, outputs, terms)?;
        let b = layout(shape.dtypes[0], terms, rows, terms)?;
        let c = layout(shape.dtypes[1], outputs, rows, out_stride)?;

        let preference = returned(Handle::NULL, |it| unsafe {
            blas.cublasLtMatmulPreferenceCreate(it)
        })?;
        self.prefer(
            preference,
            PREF_MAX_WORKSPACE_BYTES,
            self.workspace_bytes as u64,
        )?;
        if shape.dtypes[1] != DType::F32 {
            self.prefer(
                preference,
                PREF_REDUCTION_SCHEME_MASK,
                REDUCTION_SCHEME_COMPUTE_TYPE,
            )?;
        }
        // Unless told, it takes every matrix to be aligned to 256 bytes. C is the same matrix as D.
        for (attribute, matrix) in (PREF_MIN_ALIGNMENT_A_BYTES..).zip([0, 1, 2, 2]) {
            self.prefer(preference, attribute, shape.alignments[matrix])?;
        }
        let mut choice = Heuristic::default();
        let found = returned(0, |found| unsafe {
            blas.cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                description,
                a,
                b,
                c,
                c,
                preference,
                1,
                &mut choice,
                found,
            )
        });
        unsafe { blas.cublasLtMatmulPreferenceDestroy(preference)? };
        let algorithm = match found {
            Ok(0)
            | Err(Error::Cuda {
                status: STATUS_NOT_SUPPORTED,
                ..
            }) => None,
            Ok(_) => Some(choice.algorithm),
            Err(error) => return Err(error),
        };
        Ok(Plan {
            description,
            layouts: [a, b, c],
            algorithm,
        })
    }

    fn drop_plans(&mut self) -> Result<(), Error> {
        for (_, plan) in self.plans.drain() {
            plan.layouts
                .into_iter()
                .try_for_each(|layout| unsafe { self.blas.cublasLtMatrixLayoutDestroy(layout) })?;
            unsafe { self.blas.cublasLtMatmulDescDestroy(plan.description)? };
        }
        Ok(())
    }

    /// False if cuBLASLt has no algorithm for the product, which then has not been done.
    ///
    /// # Safety
    /// The matrices and the workspace must lie in live buffers of the current card.
    pub unsafe fn multiply(&mut self, product: &Product, stream: Handle) -> Result<bool, Error> {
        let shape = Shape::of(product);
        if !self.plans.contains_key(&shape) {
            if self.plans.len() == MAX_PLANS {
                self.drop_plans()?;
            }
            self.plans.insert(shape, self.plan(shape, product.bias)?);
        }
        let Plan {
            description,
            layouts: [a, b, c],
            algorithm: Some(algorithm),
        } = self.plans[&shape]
        else {
            return Ok(false);
        };
        if product.bias.address != 0 {
            self.describe(description, DESC_BIAS_POINTER, product.bias.address)?;
        }
        let out = product.out.address;
        unsafe {
            self.blas.cublasLtMatmul(
                self.handle,
                description,
                &1.0,
                product.weights,
                a,
                product.inputs,
                b,
                &f32::from(product.add),
                out,
                c,
                out,
                c,
                &algorithm,
                self.workspace,
                self.workspace_bytes,
                stream,
            )?;
        }
        Ok(true)
    }
}

impl Drop for Multiplier {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        let _ = self.drop_plans();
        let _ = unsafe { self.blas.cublasLtDestroy(self.handle) };
    }
}
