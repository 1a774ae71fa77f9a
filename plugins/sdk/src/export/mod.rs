//! The export macros, and what they expand to.

#[cfg(target_arch = "wasm32")]
pub mod component;

/// Makes a [`Tracker`](crate::Tracker) this component's plugin.
#[macro_export]
macro_rules! export_tracker {
    ($plugin:ty) => {
        $crate::export_plugin!($plugin, Tracker, tracker);
    };
}

/// Makes a [`Hook`](crate::Hook) this component's plugin.
#[macro_export]
macro_rules! export_hook {
    ($plugin:ty) => {
        $crate::export_plugin!($plugin, Hook, hook);
    };
}

/// Makes a [`Scheduler`](crate::Scheduler) this component's plugin.
#[macro_export]
macro_rules! export_scheduler {
    ($plugin:ty) => {
        $crate::export_plugin!($plugin, Scheduler, scheduler);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_plugin {
    ($plugin:ty, $kind:ident, $world:ident) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            use $crate::export::component::{Exported, lifecycle, $world as bindings};

            struct RoundpenExport;

            impl Exported for RoundpenExport {
                type Plugin = $plugin;
                const SUMMARY: &str = env!("CARGO_PKG_DESCRIPTION");
            }

            type RoundpenGuest = bindings::Guest<RoundpenExport>;
    lifecycle::export!(RoundpenGuest with_types_in lifecycle);
    bindings::export!(RoundpenGuest with_types_in bindings);
        };

        // A native build exports nothing; this keeps the plugin from being reported as dead code.
        const _: fn(&mut $plugin) -> $crate::Result = <$plugin as $crate::$kind>::configure;
    };
}
