//! What the host allocates for each step of a scheduler. Unlike a time, that count is exact.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use roundpen_core::config::PluginConfig;
use roundpen_core::engine::ParameterGroup;
use roundpen_core::plugin::{Kind, Plan};
use roundpen_sandbox::Sandbox;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: all memory comes from `System` and goes back to it, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's duties are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_schedulers_step_allocates_its_answer_alone() {
    let mut config = PluginConfig::new("torch-lr");
    config.config.insert("kind".into(), "ExponentialLR".into());
    config.config.insert("gamma".into(), 0.5.into());
    let sandbox = Sandbox::new(roundpen_bundled::ALL).unwrap();
    let mut scheduler = sandbox.load(&config, Kind::Scheduler).unwrap().scheduler(0).unwrap();
    let values = [("lr".into(), 1.0), ("momentum".into(), 0.9)].into();
    let mut groups = [ParameterGroup { name: "default".into(), optimizer: 0, values }];
    scheduler.start(Plan::default(), &mut groups).unwrap();
    scheduler.step(None, &mut groups).unwrap();

    let before = ALLOCATIONS.get();
    scheduler.step(None, &mut groups).unwrap();
    let count = ALLOCATIONS.get() - before;
    // The list of groups, a name, the list of values, and two keys.
    assert!(count <= 5, "{count} allocations");
    assert_eq!(groups[0].values["lr"], 0.25);
}
