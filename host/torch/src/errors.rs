//! libtorch's errors, made readable.

use anyhow::{Error, Result, anyhow};

/// `error` without libtorch's C++ backtrace, and with advice if memory ran out.
pub fn readable(error: Error) -> Error {
    let text = format!("{error:#}");
    let message = text.split("\nException raised from").next().unwrap_or_default();
    let message = message.replace("Internal torch error: ", "");
    if message.contains("out of memory") || message.contains("can't allocate memory") {
        let facts = message.split(" If reserved but unallocated").next().unwrap_or_default();
        return anyhow!(
            "out of memory: {}\nHalve data.batch_size and double trainer.accumulate_grad_batches, \
             which gives the same updates; set trainer.precision = \"bf16-mixed\"; or, with \
             several ranks, set trainer.shard_optimizer = true or trainer.strategy = \"fsdp\"",
            facts.trim()
        );
    }
    if message == text { error } else { anyhow!(message.trim().to_owned()) }
}

/// Runs `work`, and makes its error [`readable`].
pub fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(readable)
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind, Tensor};

    use super::*;

    #[test]
    fn an_error_from_libtorch_is_one_line() {
        let ones = Tensor::ones([2, 3], (Kind::Float, Device::Cpu));
        let message = readable(ones.f_mm(&ones).unwrap_err().into()).to_string();
        assert_eq!(message, "mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)");
    }

    #[test]
    fn running_out_of_memory_names_the_settings_that_help() {
        let error = Tensor::f_empty([1 << 58], (Kind::Float, Device::Cpu)).unwrap_err();
        let message = readable(error.into()).to_string();
        assert!(message.starts_with("out of memory") && message.contains("data.batch_size"));
    }
}
