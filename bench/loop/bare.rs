//! The floor for the benchmark's MLP: a tch loop with no logging, no checks and no plugins.
//!
//! Arguments: the work's folder, the library of `fused_adamw.cpp`, the folder for the results, steps,
//! warm-up steps, batch size and learning rate.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fs;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use roundpen::tch::{self, Kind, Tensor};

type FusedAdamW = unsafe extern "C" fn(*const *const c_void, usize, f64);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [folder, library, out, steps, warm_up, batch_size, lr] = &arguments[..] else {
        anyhow::bail!("run this through ./x bench");
    };
    let (steps, warm_up, batch_size, lr): (i64, i64, i64, f64) =
        (steps.parse()?, warm_up.parse()?, batch_size.parse()?, lr.parse()?);
    // SAFETY: the library is built from fused_adamw.cpp, whose function has this signature.
    let library = unsafe { libloading::Library::new(library.as_str()) }?;
    // SAFETY: as above.
    let update = unsafe { library.get::<FusedAdamW>("fused_adamw") }?;
    tch::set_num_threads(1);

    let read = |name| {
        Tensor::read_safetensors(Path::new(folder).join(name)).map(HashMap::<_, _>::from_iter)
    };
    let (data, mut weights) = (read("data.safetensors")?, read("weights.safetensors")?);
    let names = ["hidden.weight", "hidden.bias", "head.weight", "head.bias"];
    let take = |name| Ok(weights.remove(name).context(name)?.set_requires_grad(true));
    let parameters: Vec<Tensor> = names.into_iter().map(take).collect::<Result<_>>()?;
    let moments = parameters.iter().chain(&parameters).map(Tensor::zeros_like);
    let counts = names.map(|_| Tensor::zeros([], (Kind::Float, tch::Device::Cpu)));
    let state: Vec<Tensor> = moments.chain(counts).collect();

    let (mut step_ends, mut last) = (Vec::new(), Tensor::new());
    for step in 0..steps {
        if step == warm_up {
            fs::write(Path::new(out).join("warm"), "")?;
        }
        let start = step * batch_size % data["y"].size()[0];
        let (x, y) =
            (data["x"].narrow(0, start, batch_size), data["y"].narrow(0, start, batch_size));
        let hidden = x.linear(&parameters[0], Some(&parameters[1])).relu();
        last = hidden.linear(&parameters[2], Some(&parameters[3])).cross_entropy_for_logits(&y);
        let gradients = Tensor::run_backward(&[&last], &parameters, false, false);
        let all = parameters.iter().chain(&gradients).chain(&state);
        let pointers: Vec<*const c_void> = all.map(|tensor| tensor.as_ptr().cast()).collect();
        // SAFETY: these are five lists of four live tensors, in the order that the function takes.
        tch::no_grad(|| unsafe { update(pointers.as_ptr(), names.len(), lr) });
        step_ends.push(UNIX_EPOCH.elapsed()?.as_secs_f64());
    }
    let steps = serde_json::to_vec(&(step_ends, last.double_value(&[])))?;
    Ok(fs::write(Path::new(out).join("steps.json"), steps)?)
}
