//! Prints, as one JSON object, how a model's work would fall on many threads. The argument is their
//! number, which is 64 by default. Nothing is computed, so any machine will do.

mod stages;

use tapetum_kernels::cpu::InstructionSet;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = std::env::args().nth(1);
    let threads = argument.map_or(Ok(64), |text| text.parse())?;
    println!("{}", stages::report(InstructionSet::choose()?, threads)?);
    Ok(())
}
