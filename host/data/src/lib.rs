//! Reads data files and cuts them into batches.
