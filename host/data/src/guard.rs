//! Keeps a decoder's panic on a damaged file from ending the process.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, anyhow};

thread_local! {
    static GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `decode`, and makes its panic an error that prints nothing. The decoder is then unusable.
pub fn without_panic<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    static QUIETED: Once = Once::new();
    QUIETED.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !GUARDED.get() {
                print(info);
            }
        }));
    });
    let before = GUARDED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(decode));
    GUARDED.set(before);
    result.unwrap_or_else(|payload| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let cause = formatted.or(payload.downcast_ref::<&str>().copied());
        Err(anyhow!("{}", cause.unwrap_or("the decoder gave up")))
    })
}
