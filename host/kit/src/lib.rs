//! Scaffolds, builds, inspects and checks plugins, without libtorch.
