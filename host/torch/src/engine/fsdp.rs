//! Weights of which each rank holds a shard. FSDP2 gathers them for a pass and reduces their
//! gradients. The engine treats each shard as a parameter of its own, except in what is here.

use anyhow::Result;
use roundpen_core::array::{Array, DType};
use roundpen_core::ranks::Ranks;
use roundpen_core::weights::{Shard, TensorSource};
use tch::{Device, Tensor};

use super::finite_check;
use super::optimizer::Parameter;
use super::weights::{Weights, owner};
use crate::arrays::shape_of;
use crate::group::Group;

/// Collective: the 2-norm of the whole gradient, as `float64`. Each element counts on one rank.
pub fn total_norm(
    parameters: &[Parameter],
    gradients: &[Option<Tensor>],
    device: Device,
    group: &Group,
) -> Result<Tensor> {
    let counts = |p: &Parameter| p.shard.map_or(group.rank() == 0, |s| s.is_first_replica);
    let counted = parameters.iter().zip(gradients).filter(|(parameter, _)| counts(parameter));
    let local: Vec<_> = counted.map(|(_, g)| g.as_ref().map(Tensor::shallow_clone)).collect();
    let mut square = finite_check::total_norm(&local, device)?.f_square()?.f_reshape([1])?;
    group.sum_in_place(&mut square)?;
    Ok(square.f_sqrt()?.f_squeeze()?)
}

/// This rank's tensors for saving, with [`TensorSource::shard`] set for those that are shards.
pub struct WithShards<'a, S>(pub S, pub &'a Weights);

impl<S: TensorSource> TensorSource for WithShards<'_, S> {
    fn names(&self) -> Vec<String> {
        self.0.names()
    }

    fn describe(&self, name: &str) -> Result<(DType, Vec<usize>)> {
        self.0.describe(name)
    }

    fn read(&self, name: &str) -> Result<Array> {
        self.0.read(name)
    }

    fn shard(&self, name: &str) -> Option<Shard> {
        let (weight, shard) = owner(self.1, name)?;
        (self.describe(name).ok()?.1 == shape_of(&weight.tensor)).then_some(shard)
    }
}
