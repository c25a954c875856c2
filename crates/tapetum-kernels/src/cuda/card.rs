//! What the driver says about a card.

use std::ffi::{CStr, c_int};

use super::libraries::{Driver, returned};
use crate::Error;

const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
const ATTRIBUTE_CAPABILITY_MAJOR: c_int = 75;
const ATTRIBUTE_CAPABILITY_MINOR: c_int = 76;
/// The first compute capability with bf16, and with asynchronous copies to shared memory.
pub const AMPERE: u32 = 80;

#[derive(Clone)]
pub struct Card {
    pub(super) device: c_int,
    pub name: String,
    /// The compute capability, such as 75 for 7.5.
    pub capability: u32,
    /// The number of streaming multiprocessors.
    pub(super) multiprocessors: usize,
    /// The total memory, in bytes.
    pub memory: usize,
}

impl Card {
    pub(super) fn read(driver: &Driver, ordinal: c_int) -> Result<Self, Error> {
        // SAFETY: each pointer is to a local of the size that the call takes.
        unsafe {
            let device = returned(0, |device| driver.cuDeviceGet(device, ordinal))?;
            let attribute = |attribute| {
                returned(0, |value| {
                    driver.cuDeviceGetAttribute(value, attribute, device)
                })
            };
            let mut name = [0; 256];
            driver.cuDeviceGetName(name.as_mut_ptr(), 255, device)?;
            let major = attribute(ATTRIBUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(ATTRIBUTE_CAPABILITY_MINOR)?;
            Ok(Self {
                device,
                name: CStr::from_ptr(name.as_ptr()).to_string_lossy().into_owned(),
                capability: (10 * major + minor) as u32,
                multiprocessors: attribute(ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory: returned(0, |bytes| driver.cuDeviceTotalMem_v2(bytes, device))?,
            })
        }
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "cuda:{} ({}, sm_{}, {} MiB)",
            self.device,
            self.name,
            self.capability,
            self.memory >> 20
        )
    }
}
