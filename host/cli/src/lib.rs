//! A PyTorch trainer whose trackers, hooks and schedulers are sandboxed WebAssembly components.
