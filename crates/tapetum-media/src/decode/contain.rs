//! Survives a panic behind a C interface, where unwinding would end the process.
//!
//! The AV1 decoder `re_rav1d` is Rust behind `extern "C"` functions, and some damaged files make it
//! panic. `catch_unwind` cannot catch that, and no library does it within one process. So a panic
//! hook stops the thread before it unwinds, at the cost of leaking that thread. Decoding in a child
//! process would leak nothing, but tapetum has no such process.

use std::cell::Cell;
use std::sync::{Once, mpsc};
use std::{panic, thread};

/// The AV1 decoder keeps large tables on its stack.
const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// This is set only on the threads of [`contained`], and tells their caller of a panic.
    static REPORT_PANIC: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

/// Runs `work` on a thread of its own, and gives `None` if it panics. The panic hook runs before
/// any unwinding, and parks that thread for good, so what the thread holds is never freed, and the
/// hook can no longer be replaced.
pub fn contained<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(install_hook);
    let (sender, receiver) = mpsc::channel();
    let run = move || {
        let on_panic = sender.clone();
        REPORT_PANIC.set(Some(Box::new(move || drop(on_panic.send(None)))));
        let result = work();
        drop(sender.send(Some(result)));
    };
    let thread = thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(run).ok()?;
    receiver.recv().ok()?
}

/// Panics on other threads go on as they did before.
fn install_hook() {
    let earlier = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        earlier(panic);
        if let Ok(Some(report)) = REPORT_PANIC.try_with(Cell::take) {
            report();
            loop {
                thread::park();
            }
        }
    }));
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn divide(by: u32) -> u32 {
        12 / by
    }

    /// This runs in a process of its own, because the test harness takes the hook back before it
    /// ends.
    #[test]
    fn a_panic_behind_a_c_interface_fails_only_its_own_work() {
        const PASSED: i32 = 42;
        if std::env::var_os("IS_CHILD").is_none() {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            let output = child
                .arg("a_panic_behind_a_c_interface")
                .env("IS_CHILD", "1")
                .output()
                .unwrap();
            return assert_eq!(output.status.code(), Some(PASSED), "{output:?}");
        }
        let results = [3, 0, 4].map(|by| contained(move || divide(by)));
        let others_unwind = panic::catch_unwind(|| divide(13).checked_sub(1).unwrap()).is_err();
        std::process::exit(if results == [Some(4), None, Some(3)] && others_unwind {
            PASSED
        } else {
            1
        });
    }
}
