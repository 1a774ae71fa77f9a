//! Models, optimizers and process groups on libtorch.
