//! Sums one optimizer's gradients over ranks, together with all else that a step must agree on.

use std::sync::Arc;

use anyhow::Result;
use roundpen_core::engine::Rider;
use tch::{Device, Kind, Tensor};

use super::number::Number;
use crate::bridge::distributed::Reducer;
use crate::group::Group;

/// DDP's size of a bucket.
const BUCKET: usize = 25 << 20;

/// What is summed besides the gradients.
pub struct Totals {
    /// Of the window's batches.
    pub weight: Number,
    /// Above 0 if a loss was not finite.
    pub faults: Number,
    pub rider: Rider,
    /// For each parameter, whether it has a gradient.
    pub used: Vec<bool>,
}

pub struct Exchange {
    group: Arc<Group>,
    reducer: Reducer,
    /// The device, if reading from it would wait.
    queued: Option<Device>,
}

impl Exchange {
    pub fn new(group: Arc<Group>, parameters: &[&Tensor], queued: Option<Device>) -> Result<Self> {
        let length =
            if queued.is_some() { 2 } else { 2 + Rider::default().len() + parameters.len() };
        let tail = Tensor::f_zeros([length as i64], (Kind::Float, queued.unwrap_or(Device::Cpu)))?;
        let tail = tail.f_set_requires_grad(true)?;
        let sizes: Vec<_> = parameters.iter().map(|p| (p.kind(), p.numel())).collect();
        let all = parameters.iter().copied().chain([&tail]).collect();
        Ok(Self { reducer: group.reducer(&all, &buckets(&sizes))?, group, queued })
    }

    /// Comes before the window's last backward pass, that of `loss`; or in its place.
    pub fn begin(&mut self, loss: Option<&Tensor>) -> Result<()> {
        self.reducer.begin(loss)
    }

    /// Collective: waits for the sums. On the CPU, a model of one bucket pays one all-reduce. On a
    /// GPU, what the host needs at once goes over Gloo while the device works.
    pub fn finish(&mut self, own: &Totals) -> Result<Totals> {
        let mut host: Vec<f32> = own.rider.to_vec();
        host.extend(own.used.iter().map(|&used| f32::from(used)));
        let tail = match self.queued {
            Some(device) => {
                let parts = [&own.weight, &own.faults].map(|part| part.tensor(Kind::Float, device));
                Tensor::f_stack(&parts.into_iter().collect::<Result<Vec<_>>>()?, 0)?
            }
            None => {
                host.extend([own.weight.read()? as f32, own.faults.read()? as f32]);
                Tensor::f_from_slice(&host)?
            }
        };
        let tail = self.group.collective(|| self.reducer.finish(&tail))?;
        let (weight, faults) = if self.queued.is_some() {
            host = self.group.sum(&host, Device::Cpu)?;
            (Number::of(&tail.f_get(0)?, self.queued)?, Number::of(&tail.f_get(1)?, self.queued)?)
        } else {
            let count = host.len();
            tail.f_copy_data(&mut host, count)?;
            (Number::Known(host[count - 2].into()), Number::Known(host[count - 1].into()))
        };
        let used = host[own.rider.len()..][..own.used.len()].iter().map(|&n| n > 0.0).collect();
        Ok(Totals { weight, faults, rider: std::array::from_fn(|i| host[i]), used })
    }
}

/// The bucket of each parameter, given its type and size, and then that of the tail. Buckets fill
/// from the model's end, where gradients come first. They depend on nothing else, because where a
/// number lies in its bucket decides the order in which ranks add it up.
fn buckets(parameters: &[(Kind, usize)]) -> Vec<usize> {
    // Each type's latest bucket, with its bytes.
    let mut filling: Vec<(Kind, usize, usize)> = Vec::new();
    let mut count = 0;
    let mut bucket_of = vec![0; parameters.len()];
    for (i, &(kind, size)) in parameters.iter().enumerate().rev() {
        filling.retain(|&(.., bytes)| bytes < BUCKET);
        let n = filling.iter().position(|bucket| bucket.0 == kind).unwrap_or_else(|| {
            filling.push((kind, count, 0));
            count += 1;
            filling.len() - 1
        });
        filling[n].2 += size * kind.elt_size_in_bytes();
        bucket_of[i] = filling[n].1;
    }
    let last_is_float = filling.last().is_some_and(|b| (b.0, b.1 + 1) == (Kind::Float, count));
    bucket_of.push(count - usize::from(last_is_float));
    bucket_of
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_fill_from_the_end_and_the_tail_is_in_the_last() {
        let (small, large) = ((Kind::Float, 100), (Kind::Float, BUCKET / 4));
        let double = (Kind::Double, 100);
        assert_eq!(buckets(&[small, small]), [0, 0, 0]);
        assert_eq!(buckets(&[small, large, small]), [1, 0, 0, 1]);
        assert_eq!(buckets(&[large, large]), [1, 0, 1]);
        assert_eq!(buckets(&[small, double, small]), [0, 1, 0, 2]);
        assert_eq!(buckets(&[double]), [0, 1]);
    }
}
