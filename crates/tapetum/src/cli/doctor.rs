//! `tapetum doctor`: the devices, their libraries, and every operation against its reference.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use tapetum_kernels::cpu::InstructionSet;
use tapetum_kernels::cuda::{self, Search};
use tapetum_kernels::self_test::{self, Depth};

use super::flags::DeviceFlags;
use super::values::{self, Precision};

#[derive(Args)]
pub struct DoctorArgs {
    /// The type to test [default: each that the device has]
    #[arg(long, default_value = "auto", hide_default_value = true, value_parser = values::precision)]
    dtype: Precision,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn doctor(arguments: &DoctorArgs) -> Result<()> {
    super::logging::start(tracing::level_filters::LevelFilter::WARN, false, &[]);
    let mut out = super::streams::Stdout::open()?;
    let sets: Vec<&str> = InstructionSet::available()
        .into_iter()
        .map(InstructionSet::name)
        .collect();
    let (cores, memory) = (
        std::thread::available_parallelism()?,
        tapetum_engine::available_bytes() >> 20,
    );
    writeln!(out, "tapetum {}", env!("CARGO_PKG_VERSION"))?;
    writeln!(
        out,
        "CPU: {cores} core(s), {memory} MiB free, path {} (of {})",
        InstructionSet::choose()?.name(),
        sets.join(", ")
    )?;
    match cuda::search() {
        Ok(Search::Found(cards)) => {
            cards
                .all
                .iter()
                .try_for_each(|card| writeln!(out, "GPU: {card}"))?;
            for (library, found) in cards.libraries() {
                writeln!(
                    out,
                    "{library}: {}",
                    found.unwrap_or_else(|error| format!("not found: {error}"))
                )?;
            }
        }
        Ok(Search::Nothing(reason)) => writeln!(out, "GPU: none, as {reason}")?,
        Err(error) => writeln!(out, "GPU: {error}")?,
    }

    let (device, mut failed) = (arguments.device.open(None)?, Vec::new());
    for dtype in arguments
        .dtype
        .0
        .map_or_else(|| device.dtypes(), |dtype| vec![dtype])
    {
        let ranks = device.backends(dtype)?;
        writeln!(out, "self-test on {}:", ranks[0].describe())?;
        for (operation, outcome) in self_test::run(&ranks, Depth::Thorough, &[]) {
            writeln!(
                out,
                "  {operation}: {}",
                outcome
                    .as_ref()
                    .map_or_else(|problem| format!("FAILED {problem}"), |()| "ok".to_owned())
            )?;
            failed.extend(outcome.err().map(|_| format!("{operation} in {dtype}")));
        }
    }
    ensure!(
        failed.is_empty(),
        "the self-test failed: {}",
        failed.join(", ")
    );
    Ok(())
}
