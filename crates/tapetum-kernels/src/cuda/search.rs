//! Looks for NVIDIA's driver and its cards, and explains why there are none.

use std::ffi::c_int;
use std::path::Path;
use std::sync::Arc;

use super::card::Card;
use super::cards::{Cards, NEWER_DRIVER};
use super::libraries::returned;
use super::locate::{self, Unusable};
use crate::Error;

/// `cuInit` returns this if the loader has found only a toolkit's stub of the driver.
const ERROR_STUB_LIBRARY: c_int = 34;
const ERROR_NO_DEVICE: c_int = 100;
/// The driver's kernel module makes this file, and a container has it only if it is given a card.
const DEVICE_FILE: &str = "/dev/nvidiactl";

pub enum Search {
    Found(Cards),
    /// There is no card to use, for this reason.
    Nothing(String),
}

/// Looks for cards. An error means that there may be a card, but its driver does not work.
pub fn search() -> Result<Search, Error> {
    let refuse = |problem: String| Err(Error::Device(problem));
    let driver = match locate::open_driver() {
        Ok(driver) => driver,
        Err(Unusable::Absent) => {
            return without_cards("NVIDIA's driver (libcuda.so.1) is not installed");
        }
        Err(Unusable::TooOld(text)) => {
            return refuse(format!(
                "NVIDIA's driver is too old ({text}); {NEWER_DRIVER}"
            ));
        }
        Err(Unusable::Broken(text)) => {
            return refuse(format!(
                "NVIDIA's driver does not load ({text}); --device cpu does without it"
            ));
        }
    };
    // SAFETY: each call writes at most one integer.
    let count = match unsafe { driver.cuInit(0) } {
        Ok(()) => returned(0, |count| unsafe { driver.cuDeviceGetCount(count) })?,
        Err(error) if error.has_status(ERROR_NO_DEVICE) => 0,
        Err(error) if error.has_status(ERROR_STUB_LIBRARY) => {
            return without_cards(
                "the libcuda.so.1 that the loader finds is a toolkit's stub, not the driver",
            );
        }
        Err(error) => {
            return refuse(format!(
                "NVIDIA's driver does not start ({error}); --device cpu does without it"
            ));
        }
    };
    if count == 0 {
        return without_cards("NVIDIA's driver sees no card");
    }
    let all = (0..count)
        .map(|ordinal| Card::read(&driver, ordinal))
        .collect::<Result<_, Error>>()?;
    let version = returned(0, |version| unsafe { driver.cuDriverGetVersion(version) })?;
    Ok(Search::Found(Cards {
        driver: Arc::new(driver),
        version,
        all,
    }))
}

fn without_cards(reason: &str) -> Result<Search, Error> {
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    explain_absence(reason, Path::new(DEVICE_FILE).exists(), visible.as_deref())
}

/// Finding no card is an error on a machine that has one, unless the user has hidden them all.
fn explain_absence(
    reason: &str,
    has_device_file: bool,
    visible_devices: Option<&str>,
) -> Result<Search, Error> {
    let are_hidden = visible_devices.is_some_and(|list| list.is_empty() || list.starts_with('-'));
    if are_hidden || !has_device_file {
        return Ok(Search::Nothing(reason.to_owned()));
    }
    Err(Error::Device(format!(
        "this machine has an NVIDIA device ({DEVICE_FILE}), but {reason}; check the driver, and that LD_LIBRARY_PATH and \
         CUDA_VISIBLE_DEVICES hide nothing, or give --device cpu"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_with_a_device_runs_on_the_cpu_only_if_its_cards_are_hidden() {
        let is_refused = |has_device_file, visible| {
            explain_absence("no driver", has_device_file, visible).is_err()
        };
        assert!(is_refused(true, None));
        assert!(is_refused(true, Some("0")));
        assert!(!is_refused(true, Some("")));
        assert!(!is_refused(true, Some("-1")));
        assert!(!is_refused(false, None));
    }
}
