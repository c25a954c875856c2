//! The keys that name cached work. A key covers everything that decides the value that it names.

mod key;
mod page_keys;

pub use self::key::key;
pub use self::page_keys::{PageKeys, RequestKeys};
