//! Runs dense products through cuBLASLt, and keeps a plan for each shape.
//!
//! cuBLASLt is column-major, so to it a [`Product`] is `out' = transpose(weights') * inputs'`.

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
/// The attributes for the alignments of B, C and D have the next three numbers.
const PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
/// The parts of a split sum are joined in f32, and not in the type of the output.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;
const STATUS_NOT_SUPPORTED: c_int = 15;
/// Each number of rows has its own plans, so they are all dropped when there are this many.
const MAX_PLANS: usize = 4096;

/// The `cudaDataType` of a type.
fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F32 => 0,
        DType::F16 => 2,
        DType::Bf16 => 14,
    }
}

/// The largest power of two, up to 256, that divides both an address and a stride in bytes.
fn alignment(address: Address, stride: usize) -> u32 {
    1 << (address | stride as u64 | 256).trailing_zeros()
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    rows: usize,
    terms: usize,
    outputs: usize,
    out_stride: usize,
    operand_dtype: DType,
    out_dtype: DType,
    weights_alignment: u32,
    inputs_alignment: u32,
    out_alignment: u32,
    /// This is `None` if the product has no bias.
    bias_alignment: Option<u32>,
}

impl Shape {
    fn of(product: &Product) -> Self {
        let Product { bias, out, .. } = *product;
        let operand_row_bytes = product.terms * product.dtype.bytes();
        let out_row_bytes = product.out_stride * out.dtype().bytes();
        Self {
            rows: product.rows,
            terms: product.terms,
            outputs: product.outputs,
            out_stride: product.out_stride,
            operand_dtype: product.dtype,
            out_dtype: out.dtype(),
            weights_alignment: alignment(product.weights, operand_row_bytes),
            inputs_alignment: alignment(product.inputs, operand_row_bytes),
            out_alignment: alignment(out.address, out_row_bytes),
            bias_alignment: (!bias.is_null()).then(|| alignment(bias.address, 0)),
        }
    }
}

/// cuBLASLt's description of the products of one [`Shape`], and the algorithm that it chose.
struct Plan {
    description: Handle,
    /// These are the layouts of the weights (A), the inputs (B) and the outputs (C and D).
    layouts: [Handle; 3],
    /// This is `None` if cuBLASLt offers no algorithm.
    algorithm: Option<[u64; 8]>,
}

/// One card's cuBLASLt handle, with its workspace and its plans.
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

    fn set_attribute<T>(
        &self,
        description: Handle,
        attribute: c_int,
        value: T,
    ) -> Result<(), Error> {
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

    fn set_preference<T>(
        &self,
        preference: Handle,
        attribute: c_int,
        value: T,
    ) -> Result<(), Error> {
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

        let scale_type = data_type(DType::F32);
        let description = returned(Handle::NULL, |it| unsafe {
            blas.cublasLtMatmulDescCreate(it, COMPUTE_32F, scale_type)
        })?;
        self.set_attribute(description, DESC_TRANSA, OP_T)?;
        if !bias.is_null() {
            self.set_attribute(description, DESC_EPILOGUE, EPILOGUE_BIAS)?;
            self.set_attribute(description, DESC_BIAS_POINTER, bias.address)?;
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
        let a = layout(shape.operand_dtype, shape.terms, shape.outputs, shape.terms)?;
        let b = layout(shape.operand_dtype, shape.terms, shape.rows, shape.terms)?;
        let c = layout(shape.out_dtype, shape.outputs, shape.rows, shape.out_stride)?;
        let layouts = [a, b, c];
        let algorithm = self.choose_algorithm(shape, description, layouts)?;
        Ok(Plan {
            description,
            layouts,
            algorithm,
        })
    }

    /// Asks cuBLASLt's heuristic for its best algorithm, if it has one.
    fn choose_algorithm(
        &self,
        shape: Shape,
        description: Handle,
        [a, b, c]: [Handle; 3],
    ) -> Result<Option<[u64; 8]>, Error> {
        let blas = &self.blas;
        let preference = returned(Handle::NULL, |it| unsafe {
            blas.cublasLtMatmulPreferenceCreate(it)
        })?;
        self.set_preference(
            preference,
            PREF_MAX_WORKSPACE_BYTES,
            self.workspace_bytes as u64,
        )?;
        if shape.out_dtype != DType::F32 {
            self.set_preference(
                preference,
                PREF_REDUCTION_SCHEME_MASK,
                REDUCTION_SCHEME_COMPUTE_TYPE,
            )?;
        }
        // By default cuBLASLt assumes that every matrix is aligned to 256 bytes. C is the same
        // matrix as D.
        let alignments = [
            shape.weights_alignment,
            shape.inputs_alignment,
            shape.out_alignment,
            shape.out_alignment,
        ];
        for (attribute, alignment) in (PREF_MIN_ALIGNMENT_A_BYTES..).zip(alignments) {
            self.set_preference(preference, attribute, alignment)?;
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
        match found {
            Ok(0) => Ok(None),
            Ok(_) => Ok(Some(choice.algorithm)),
            Err(error) if error.has_status(STATUS_NOT_SUPPORTED) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn drop_plans(&mut self) -> Result<(), Error> {
        for (_, plan) in self.plans.drain() {
            for layout in plan.layouts {
                unsafe { self.blas.cublasLtMatrixLayoutDestroy(layout)? };
            }
            unsafe { self.blas.cublasLtMatmulDescDestroy(plan.description)? };
        }
        Ok(())
    }

    /// Queues a product. Returns false, having queued nothing, if cuBLASLt has no algorithm for it.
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
        if !product.bias.is_null() {
            self.set_attribute(description, DESC_BIAS_POINTER, product.bias.address)?;
        }
        let out = product.out.address;
        let alpha = 1.0;
        let beta = f32::from(product.add);
        unsafe {
            self.blas.cublasLtMatmul(
                self.handle,
                description,
                &alpha,
                product.weights,
                a,
                product.inputs,
                b,
                &beta,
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
