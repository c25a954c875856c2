//! `tapetum doctor` prints the devices and their libraries, and tests every operation against its reference.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use tapetum_kernels::cpu::InstructionSet;
use tapetum_kernels::cuda::{self, Search};
use tapetum_kernels::self_test::{self, Depth};
use tapetum_kernels::{Backend, DType};
use tracing::level_filters::LevelFilter;

use super::logging;
use super::streams::Stdout;
use crate::config::DeviceFlags;
use crate::config::values::{self, Precision};

#[derive(Args)]
pub struct DoctorArgs {
    /// The type to test [default: each that the device has]
    #[arg(long, default_value = "auto", hide_default_value = true, value_parser = values::precision)]
    dtype: Precision,
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn doctor(arguments: &DoctorArgs) -> Result<()> {
    logging::start(LevelFilter::WARN, false, &[]);
    let mut out = Stdout::open()?;
    writeln!(out, "tapetum {}", env!("CARGO_PKG_VERSION"))?;
    describe_cpu(&mut out)?;
    describe_gpus(&mut out)?;

    let device = arguments.device.open(None)?;
    let dtypes = match arguments.dtype {
        Precision(Some(dtype)) => vec![dtype],
        Precision(None) => device.dtypes(),
    };
    let mut failures = Vec::new();
    for dtype in dtypes {
        let ranks = device.backends(dtype)?;
        failures.extend(test_operations(&mut out, &ranks, &dtype.to_string())?);
    }
    if let Precision(None) = arguments.dtype {
        let ranks = device.automatic_backends(DType::Bf16)?;
        if ranks[0].capabilities().rounds_to_integers {
            failures.extend(test_operations(&mut out, &ranks, "int16")?);
        }
    }
    ensure!(
        failures.is_empty(),
        "the self-test failed: {}",
        failures.join(", ")
    );
    Ok(())
}

fn describe_cpu(out: &mut Stdout) -> Result<()> {
    let cores = std::thread::available_parallelism()?;
    let free_mib = tapetum_engine::available_bytes() >> 20;
    let chosen = InstructionSet::choose()?.name();
    let available: Vec<&str> = InstructionSet::available()
        .into_iter()
        .map(InstructionSet::name)
        .collect();
    writeln!(
        out,
        "CPU: {cores} core(s), {free_mib} MiB free, path {chosen} (of {})",
        available.join(", ")
    )?;
    Ok(())
}

fn describe_gpus(out: &mut Stdout) -> Result<()> {
    match cuda::search() {
        Ok(Search::Found(cards)) => {
            for card in &cards.all {
                writeln!(out, "GPU: {card}")?;
            }
            for (library, found) in cards.libraries() {
                match found {
                    Ok(description) => writeln!(out, "{library}: {description}")?,
                    Err(error) => writeln!(out, "{library}: not found: {error}")?,
                }
            }
        }
        Ok(Search::Nothing(reason)) => writeln!(out, "GPU: none, as {reason}")?,
        Err(error) => writeln!(out, "GPU: {error}")?,
    }
    Ok(())
}

/// Prints a line for each operation, and returns the names of those that failed.
fn test_operations(
    out: &mut Stdout,
    ranks: &[Arc<dyn Backend>],
    dtype: &str,
) -> Result<Vec<String>> {
    writeln!(out, "self-test on {}:", ranks[0].describe())?;
    let mut failures = Vec::new();
    for (operation, outcome) in self_test::run(ranks, Depth::Thorough, &[]) {
        match outcome {
            Ok(()) => writeln!(out, "  {operation}: ok")?,
            Err(problem) => {
                writeln!(out, "  {operation}: FAILED {problem}")?;
                failures.push(format!("{operation} in {dtype}"));
            }
        }
    }
    Ok(failures)
}
