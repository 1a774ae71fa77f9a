//! Joins the SDK's traits to the exports that the WIT declares.

use std::any::Any;
use std::cell::RefCell;

use serde::de::DeserializeOwned;

use crate::{Context, Error, Result, config, host};

/// What an export macro knows.
pub trait Exported {
    type Plugin;
    const SUMMARY: &str;
}

thread_local! {
    static PLUGIN: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

fn report_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let location = panic.location().map(ToString::to_string).unwrap_or_default();
        let message = with_io_advice(panic.payload_as_str().unwrap_or("no message"));
        host::log::report_panic(&message, &location);
    }));
}

fn create<P: DeserializeOwned + 'static>(config: &str, configure: fn(&mut P) -> Result) -> Result {
    let mut plugin = config::parse(&serde_json::from_str(config)?)?;
    configure(&mut plugin)?;
    PLUGIN.set(Some(Box::new(plugin)));
    Ok(())
}

fn with<P: 'static, T>(call: impl FnOnce(&mut P) -> Result<T>) -> Result<T> {
    PLUGIN.with_borrow_mut(|plugin| {
        let plugin = plugin.as_mut().and_then(|plugin| plugin.downcast_mut());
        call(plugin.context("the host called the plugin before configure")?)
    })
}

fn message(error: Error) -> String {
    with_io_advice(&format!("{error:#}"))
}

/// Explains an error from I/O through `std`. `plugin build` finds such calls in the plugin's own
/// code, but not in its dependencies.
fn with_io_advice(message: &str) -> String {
    let is_about_std = message.contains("on this platform") || message == "can't sleep";
    if is_about_std && cfg!(target_os = "unknown") {
        let advice = "use the SDK's system, files and http, or build for wasm32-wasip2";
        return format!("{message}; std does no I/O on wasm32-unknown-unknown, so {advice}");
    }
    message.into()
}

/// A component gets two small worlds, `lifecycle` and that of its kind, which merge into one.
pub mod lifecycle {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package roundpen:sdk; world lifecycle { export roundpen:plugin/lifecycle@0.1.1; }",
        pub_export_macro: true,
        export_macro_name: "export_lifecycle",
    });
    pub use export_lifecycle as export;
}

/// Generates one kind's bindings, and implements `lifecycle` for it.
macro_rules! world {
    ($kind:ident, $macro:tt, $world:tt $(, $import:tt: $module:ident)*) => {
        use super::lifecycle::exports::roundpen::plugin::lifecycle;
        use super::{Exported, message, with};
        use crate::{About, $kind, state};

        wit_bindgen::generate!({
            path: "wit",
            inline: $world,
            pub_export_macro: true,
            export_macro_name: $macro,
            with: { $($import: crate::bindings::roundpen::plugin::$module),* },
        });

        pub struct Guest<E>(E);

        impl<E: Exported<Plugin: $kind>> lifecycle::Guest for Guest<E> {
            fn describe() -> String {
                super::report_panics();
                E::Plugin::describe(About::of::<E::Plugin>(E::SUMMARY)).into_json().to_string()
            }

            fn configure(config: String) -> Result<(), String> {
                super::report_panics();
                super::create(&config, E::Plugin::configure).map_err(message)
            }

            fn save() -> Result<Vec<u8>, String> {
                with(|plugin: &mut E::Plugin| state::save(plugin.state())).map_err(message)
            }

            fn restore(saved: Vec<u8>) -> Result<(), String> {
                with(|plugin: &mut E::Plugin| state::restore(plugin.state(), &saved))
                    .map_err(message)
            }
        }
    };
}

pub mod tracker {
    use exports::roundpen::plugin::tracker_api::{self, Entry, Failure};

    use crate::bindings::roundpen::plugin::types::RunInfo;
    use crate::record::Record;
    use crate::{Error, Retry, Run};

    world!(
        Tracker,
        "export_tracker_api",
        "package roundpen:sdk; world tracker { export roundpen:plugin/tracker-api@0.1.1; }",
        "roundpen:plugin/types@0.1.1": types,
        "roundpen:plugin/journal@0.1.1": journal
    );
    pub use export_tracker_api as export;

    fn failure(error: Error) -> Failure {
        let retry = Retry::of(&error);
        let retry_after = retry.and_then(Retry::pause).map(|pause| pause.as_secs_f64());
        Failure { retry: retry.is_some(), retry_after, message: message(error) }
    }

    impl<E: Exported<Plugin: Tracker>> tracker_api::Guest for Guest<E> {
        fn start(run: RunInfo) -> Result<(), Failure> {
            with(|plugin: &mut E::Plugin| plugin.start(&Run::of(run))).map_err(failure)
        }

        fn write(entries: Vec<Entry>) -> Result<(), Failure> {
            if entries.is_empty() {
                return with(E::Plugin::heartbeat).map_err(failure);
            }
            let records: Result<Vec<_>, _> = entries.into_iter().map(Record::of).collect();
            with(|plugin: &mut E::Plugin| plugin.write(&records?)).map_err(failure)
        }

        fn close() -> Result<(), Failure> {
            with(E::Plugin::close).map_err(failure)
        }
    }
}

pub mod hook {
    use std::cell::Cell;

    use exports::roundpen::plugin::hook_api::{self, Subscription};

    use crate::bindings::roundpen::plugin::types::RunInfo;
    use crate::{Event, On, Run};

    thread_local! {
        /// Set if the hook subscribes to only one event, which saves asking the host for its name.
        static ONLY_EVENT: Cell<Option<On>> = const { Cell::new(None) };
    }

    world!(
        Hook,
        "export_hook_api",
        "package roundpen:sdk; world hook { export roundpen:plugin/hook-api@0.1.1; }",
        "roundpen:plugin/types@0.1.1": types,
        "roundpen:plugin/events@0.1.1": events
    );
    pub use export_hook_api as export;

    impl<E: Exported<Plugin: Hook>> hook_api::Guest for Guest<E> {
        fn subscriptions() -> Vec<Subscription> {
            let wanted = with(|plugin: &mut E::Plugin| Ok(plugin.subscriptions()));
            let wanted = wanted.unwrap_or_default();
            ONLY_EVENT.set(wanted.first().filter(|_| wanted.len() == 1).map(|only| only.event));
            let named = wanted.into_iter().map(|wanted| Subscription {
                event: wanted.event.name().into(),
                requests: wanted.requests.iter().map(|request| request.name().into()).collect(),
            });
            named.collect()
        }

        fn start(run: RunInfo) -> Result<(), String> {
            with(|plugin: &mut E::Plugin| plugin.start(&Run::of(run))).map_err(message)
        }

        fn on_event(event: &hook_api::Event) -> Result<(), String> {
            let event = Event::new(event, ONLY_EVENT.get());
            with(|plugin: &mut E::Plugin| plugin.on_event(&event?)).map_err(message)
        }
    }
}

pub mod scheduler {
    use exports::roundpen::plugin::scheduler_api::{self, Group, Plan};

    world!(
        Scheduler,
        "export_scheduler_api",
        "package roundpen:sdk; world scheduler { export roundpen:plugin/scheduler-api@0.1.1; }"
    );
    pub use export_scheduler_api as export;

    fn change<P: Scheduler>(
        groups: Vec<Group>,
        call: impl FnOnce(&mut P, &mut [crate::Group]) -> crate::Result,
    ) -> Result<Vec<Group>, String> {
        let converted =
            groups.into_iter().map(|Group { name, values }| crate::Group { name, values });
        let mut converted: Vec<_> = converted.collect();
        with(|plugin| call(plugin, &mut converted)).map_err(message)?;
        Ok(converted
            .into_iter()
            .map(|crate::Group { name, values }| Group { name, values })
            .collect())
    }

    impl<E: Exported<Plugin: Scheduler>> scheduler_api::Guest for Guest<E> {
        fn default_monitor() -> Option<String> {
            with(|plugin: &mut E::Plugin| Ok(plugin.default_monitor())).unwrap_or_default()
        }

        fn start(plan: Plan, groups: Vec<Group>) -> Result<Vec<Group>, String> {
            let Plan { scheduler_steps, updates, updates_per_epoch } = plan;
            let plan = crate::Plan { scheduler_steps, updates, updates_per_epoch };
            change(groups, |plugin: &mut E::Plugin, groups| plugin.start(plan, groups))
        }

        fn resume(groups: Vec<Group>) -> Result<Vec<Group>, String> {
            change(groups, E::Plugin::resume)
        }

        fn step(metric: Option<f64>, groups: Vec<Group>) -> Result<Vec<Group>, String> {
            change(groups, |plugin: &mut E::Plugin, groups| plugin.step(metric, groups))
        }
    }
}
