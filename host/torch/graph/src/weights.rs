//! Loads the tensors that graphs share, each once.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use tch::{Device, Tensor};

use crate::archive::Archive;
use crate::bridge;
use crate::schema::{InputSpec, Payload, Payloads, ScalarType, SymInt, TensorMeta};

/// A parameter, a buffer or a constant.
#[derive(Debug)]
pub struct Weight {
    /// Its names in the Python model: several if it is tied, none if it is no parameter or buffer.
    pub names: Vec<String>,
    /// Contiguous, and the only tensor on its memory.
    pub tensor: Tensor,
    /// Whether it is a parameter.
    pub parameter: bool,
    /// Whether it required a gradient when the model was exported.
    pub requires_grad: bool,
    /// Whether it belongs in the `state_dict`.
    pub persistent: bool,
    /// Whether running a graph may change it.
    pub written: bool,
}

/// Where a tensor's elements lie. Names with the same view are tied.
#[derive(Clone, PartialEq, Eq, Hash)]
struct View {
    entry: String,
    dtype: ScalarType,
    sizes: Vec<i64>,
    strides: Vec<i64>,
    offset: i64,
}

#[derive(Default)]
pub struct Store {
    pub weights: Vec<Weight>,
    by_name: HashMap<String, usize>,
    by_view: HashMap<View, usize>,
    /// Entries that several tensors are parts of.
    storages: HashMap<(String, ScalarType), Tensor>,
}

impl Store {
    /// Loads what a graph needs, and gives the weight behind each of its inputs that is one.
    pub fn load(
        &mut self,
        archive: &mut Archive,
        graph: &str,
        specs: &[InputSpec],
    ) -> Result<Vec<Option<usize>>> {
        let state = PayloadListing::list(archive, "weights", graph)?;
        let constants = PayloadListing::list(archive, "constants", graph)?;
        let mut found = Vec::new();
        for spec in specs {
            found.push(match spec {
                InputSpec::Parameter { parameter_name: name }
                | InputSpec::Buffer { buffer_name: name, persistent: true } => {
                    Some(self.named(archive, &state, name)?)
                }
                InputSpec::Buffer { buffer_name: name, .. } => {
                    Some(self.named(archive, &constants, name)?)
                }
                // Each graph numbers its constants anew, so their names mean nothing to another.
                InputSpec::TensorConstant { tensor_constant_name: name } => {
                    Some(self.tensor(archive, &constants, name)?)
                }
                InputSpec::CustomObj { custom_obj_name: name } => {
                    bail!("\"{name}\" is a pickled object, and nothing is unpickled")
                }
                _ => None,
            });
        }
        // The state_dict is whole even where the graph leaves something out.
        for name in state.listing.config.keys() {
            self.named(archive, &state, name)?;
        }
        Ok(found)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    fn named(
        &mut self,
        archive: &mut Archive,
        folder: &PayloadListing,
        name: &str,
    ) -> Result<usize> {
        if let Some(index) = self.find(name) {
            return Ok(index);
        }
        let index = self.tensor(archive, folder, name)?;
        self.weights[index].names.push(name.to_owned());
        self.by_name.insert(name.to_owned(), index);
        Ok(index)
    }

    fn tensor(
        &mut self,
        archive: &mut Archive,
        folder: &PayloadListing,
        name: &str,
    ) -> Result<usize> {
        let payload = folder.listing.config.get(name).context("the archive has no values for it");
        let index = payload.and_then(|payload| self.payload(archive, folder.name, payload));
        index.with_context(|| format!("weight \"{name}\""))
    }

    fn payload(&mut self, archive: &mut Archive, folder: &str, payload: &Payload) -> Result<usize> {
        let (false, Some(meta)) = (payload.use_pickle, &payload.tensor_meta) else {
            bail!("it is pickled, and nothing is unpickled; make it a plain torch.Tensor");
        };
        let view = View::new(format!("data/{folder}/{}", payload.path_name), meta)?;
        // PyTorch stores all empty tensors in one entry, whether or not they are tied.
        if let Some(&index) = self.by_view.get(&view).filter(|_| !view.sizes.contains(&0)) {
            return Ok(index);
        }
        let tensor = self.read(archive, &view)?;
        self.by_view.insert(view, self.weights.len());
        self.weights.push(Weight {
            names: Vec::new(),
            tensor,
            parameter: payload.is_param,
            requires_grad: meta.requires_grad,
            persistent: folder == "weights",
            written: false,
        });
        Ok(self.weights.len() - 1)
    }

    fn read(&mut self, archive: &mut Archive, view: &View) -> Result<Tensor> {
        let View { entry, sizes, strides, offset, .. } = view;
        let kind = view.dtype.kind()?;
        let width = kind.elt_size_in_bytes() as u64;
        let absurd = || format!("its shape {sizes:?} is absurdly large");
        let (count, reach) = view.extent().with_context(absurd)?;
        let bytes = archive.size(entry)?;
        let stored = bytes / width;
        ensure!(
            reach <= stored,
            "its shape {sizes:?} needs more than the {bytes} bytes of {entry}"
        );
        archive.reserve(count.checked_mul(width).with_context(absurd)?)?;
        let whole = |archive: &mut Archive| {
            bridge::filled(stored as usize, kind, |memory| archive.read(entry, memory))
        };
        if count == stored && view.is_row_major() {
            return Ok(whole(archive)?.f_resize_(sizes)?);
        }
        let key = (entry.clone(), view.dtype);
        if !self.storages.contains_key(&key) {
            archive.reserve(bytes)?;
            self.storages.insert(key.clone(), whole(archive)?);
        }
        let mut tensor = Tensor::f_empty(sizes, (kind, Device::Cpu))?;
        tensor.f_copy_(&self.storages[&key].f_as_strided(sizes, strides, *offset)?)?;
        Ok(tensor)
    }
}

impl View {
    fn new(entry: String, meta: &TensorMeta) -> Result<Self> {
        let fixed = |size: &SymInt| match *size {
            SymInt::Int(size @ 0..) => Ok(size),
            _ => bail!("it has a size or a stride that is negative or not fixed"),
        };
        let sizes: Vec<i64> = meta.sizes.iter().map(fixed).collect::<Result<_>>()?;
        let strides: Vec<i64> = meta.strides.iter().map(fixed).collect::<Result<_>>()?;
        ensure!(sizes.len() == strides.len(), "its sizes and its strides differ in number");
        Ok(Self { entry, dtype: meta.dtype, sizes, strides, offset: fixed(&meta.storage_offset)? })
    }

    /// The number of elements, and how many stored ones they reach over.
    fn extent(&self) -> Option<(u64, u64)> {
        if self.sizes.contains(&0) {
            return Some((0, 0));
        }
        let (mut count, mut reach) = (1_u64, self.offset as u64 + 1);
        for (&size, &stride) in self.sizes.iter().zip(&self.strides) {
            count = count.checked_mul(size as u64)?;
            reach = reach.checked_add((size as u64 - 1).checked_mul(stride as u64)?)?;
        }
        Some((count, reach))
    }

    fn is_row_major(&self) -> bool {
        let mut step = 1_i64;
        self.sizes.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
            let expected = step;
            step = step.saturating_mul(size);
            size == 1 || stride == expected
        })
    }
}

/// `weights` or `constants`, as one graph lists it.
struct PayloadListing {
    name: &'static str,
    listing: Payloads,
}

impl PayloadListing {
    fn list(archive: &mut Archive, name: &'static str, graph: &str) -> Result<Self> {
        Ok(Self {
            name,
            listing: archive.json(&format!("data/{name}/{graph}_{name}_config.json"))?,
        })
    }
}
