//! The generated side of `wit/`. Its types stay inside this crate.

wasmtime::component::bindgen!({
    path: "../../wit",
    // No plugin exports all of these; each interface is looked up by itself.
    inline: "
        package roundpen:host;
        world everything {
            include roundpen:plugin/host-calls@0.1.1;
            export roundpen:plugin/lifecycle@0.1.1;
            export roundpen:plugin/tracker-api@0.1.1;
            export roundpen:plugin/hook-api@0.1.1;
            export roundpen:plugin/scheduler-api@0.1.1;
        }
    ",
    world: "roundpen:host/everything",
    imports: { default: trappable },
    with: {
        "roundpen:plugin/http.request": crate::request::Request,
        "roundpen:plugin/http.pending-response": crate::request::PendingResponse,
        "roundpen:plugin/trackers.tracker-handle": roundpen_core::tracking::TrackerHandle,
    },
});

pub use self::exports::roundpen::plugin::{hook_api, lifecycle, scheduler_api, tracker_api};
pub use self::roundpen::plugin::{events, files, http, journal, log, system, trackers, types};
