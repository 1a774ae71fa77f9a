//! The plugins that ship inside the binary. They are ordinary components, with no privilege.

/// Each bundled plugin's name and component, in the order of names.
pub static ALL: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/all.rs"));
