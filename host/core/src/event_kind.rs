//! The moments in a run of which hooks and Python models are told.

macro_rules! event_kinds {
    ($($kind:ident $name:literal,)*) => {
        /// A moment in a run that hooks can subscribe to.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum EventKind {
            $(#[doc = concat!("`", $name, "`")] $kind,)*
        }

        impl EventKind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            /// Its name in the plugin contract.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }
        }
    };
}

event_kinds! {
    FitStart "fit-start",
    FitEnd "fit-end",
    EpochStart "epoch-start",
    EpochEnd "epoch-end",
    BatchStart "batch-start",
    BatchEnd "batch-end",
    BeforeUpdate "before-update",
    SanityStart "sanity-start",
    SanityEnd "sanity-end",
    ValidationStart "validation-start",
    ValidationBatch "validation-batch",
    ValidationEnd "validation-end",
    TestStart "test-start",
    TestBatch "test-batch",
    TestEnd "test-end",
    CheckpointSaved "checkpoint-saved",
    CheckpointLoaded "checkpoint-loaded",
    Failure "failure",
}
