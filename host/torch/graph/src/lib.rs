//! Runs torch.export archives through libtorch's dispatcher.
