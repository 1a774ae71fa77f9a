//! The parts of WASI that a language's runtime would use, as a `wasm32-wasip2` build imports them.

wit_bindgen::generate!({
    inline: "
        package test:mischief;
        world runtime {
            import wasi:cli/environment@0.2.10;
            import wasi:cli/stdout@0.2.10;
            import wasi:clocks/monotonic-clock@0.2.10;
            import wasi:clocks/wall-clock@0.2.10;
            import wasi:filesystem/preopens@0.2.10;
            import wasi:random/random@0.2.10;
        }
        package wasi:io@0.2.10 {
            interface error { resource error; }
            interface poll { resource pollable { block: func(); } }
            interface streams {
                use error.{error};
                variant stream-error { last-operation-failed(error), closed }
                resource output-stream {
                    blocking-write-and-flush: func(contents: list<u8>) -> result<_, stream-error>;
                }
            }
        }
        package wasi:cli@0.2.10 {
            interface environment { get-environment: func() -> list<tuple<string, string>>; }
            interface stdout {
                use wasi:io/streams@0.2.10.{output-stream};
                get-stdout: func() -> output-stream;
            }
        }
        package wasi:clocks@0.2.10 {
            interface monotonic-clock {
                use wasi:io/poll@0.2.10.{pollable};
                now: func() -> u64;
                subscribe-duration: func(when: u64) -> pollable;
            }
            interface wall-clock {
                record datetime { seconds: u64, nanoseconds: u32 }
                now: func() -> datetime;
            }
        }
        package wasi:filesystem@0.2.10 {
            interface types { resource descriptor; }
            interface preopens {
                use types.{descriptor};
                get-directories: func() -> list<tuple<descriptor, string>>;
            }
        }
        package wasi:random@0.2.10 {
            interface random { get-random-u64: func() -> u64; }
        }
    ",
    world: "test:mischief/runtime",
    generate_all,
});

pub use self::wasi::cli::{environment, stdout};
pub use self::wasi::clocks::{monotonic_clock, wall_clock};
pub use self::wasi::filesystem::preopens;
pub use self::wasi::random::random;
