//! Compiles the CUDA kernels and prints the assembler's report on each. It needs NVRTC, but no
//! card.
//!
//!     cargo run --release -p tapetum-kernels --example compile -- 90 bfloat16

use tapetum_kernels::{DType, cuda};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, capability, name] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a capability and a type".into());
    };
    let dtype = [DType::F32, DType::Bf16, DType::F16]
        .into_iter()
        .find(|dtype| dtype.to_string() == *name)
        .ok_or("no such type")?;
    let report =
        cuda::compile_all(capability.parse()?, dtype).inspect_err(|error| eprintln!("{error}"))?;
    println!("{report}");
    Ok(())
}
