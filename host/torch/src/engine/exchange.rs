//! Sums one optimizer's gradients over ranks, together with all else that a step must agree on.
//!
//! The rest travels in the tail, a vector in the last bucket, so a small model's step costs one
//! all-reduce. In this order, the tail holds:
//!
//! - the total weight and the total loss, which the device needs;
//! - the flags, each above 0 if it is set on any rank;
//! - for each parameter, whether it has a gradient;
//! - a region for each rank's [`Tally`](super::tally::Tally), which is 0 on all other ranks. Such a
//!   sum is exact, so the scalars are the same as if they had come in a message of their own.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use roundpen_core::array::Array;
use roundpen_core::engine::Signals;
use roundpen_core::metrics::Sums;
use roundpen_core::metrics::number::Number;
use roundpen_core::ranks::Ranks;
use tch::{Device, Kind, Tensor};

use super::tally::Layout;
use crate::arrays::to_device;
use crate::bridge::distributed::Reducer;
use crate::group::Group;

/// DDP's size of a bucket.
const BUCKET_BYTES: usize = 25 << 20;

const TOTALS: usize = 2;
const FLAGS: usize = 4;
/// The length of a rank's region. A longer tally costs a message in every step.
const REGION: usize = 16;

/// Collective: turns the summed tail into all ranks' scalars and signals.
pub type Decode = Box<dyn FnOnce(&[f64]) -> Result<(Sums, Signals)>>;

pub struct Exchange {
    pub group: Arc<Group>,
    reducer: Reducer,
    device: Device,
    /// What this rank last told the others that its region holds.
    announced: Layout,
    /// The layout that each rank last announced.
    layouts: Rc<RefCell<Vec<Layout>>>,
}

impl Exchange {
    pub fn new(group: Arc<Group>, parameters: &[&Tensor], device: Device) -> Result<Self> {
        let length = TOTALS + FLAGS + parameters.len() + group.count() * REGION;
        let tail =
            Tensor::f_zeros([length as i64], (Kind::Float, device))?.f_set_requires_grad(true)?;
        let sizes: Vec<_> = parameters.iter().map(|p| (p.kind(), p.numel())).collect();
        let reducer = group
            .reducer(&parameters.iter().copied().chain([&tail]).collect(), &buckets(&sizes))?;
        Ok(Self { group, reducer, device, announced: Layout::default(), layouts: Rc::default() })
    }

    /// Comes before the step's last backward pass, that of `loss`; or in its place.
    pub fn begin(&mut self, loss: Option<&Tensor>) -> Result<()> {
        self.reducer.begin(loss)
    }

    /// Collective: ends the reduction, and gives the summed tail as `float64`. The first scalar of
    /// `tally` is the loss.
    pub fn finish(
        &mut self,
        tally: Option<(Layout, Tensor)>,
        signals: Signals,
        used: &[bool],
    ) -> Result<(Tensor, Decode)> {
        let needs_message = tally
            .as_ref()
            .is_some_and(|(layout, _)| *layout != self.announced || layout.len() > REGION);
        let flags: [bool; FLAGS] =
            [signals.interrupted, signals.out_of_time, signals.has_log_lines, needs_message];
        let mut host: Vec<f32> =
            [&[false; TOTALS], &flags[..], used].concat().into_iter().map(f32::from).collect();
        let regions = host.len();
        host.resize(regions + self.group.count() * REGION, 0.0);
        let tail = to_device(Array::from_f32(vec![host.len()], &host)?, self.device)?;
        let mut overflow = None;
        if let Some((layout, numbers)) = tally {
            for (start, length) in
                [(0, TOTALS), (regions + self.group.rank() * REGION, layout.len().min(REGION))]
            {
                let part = numbers.f_narrow(0, 0, length as i64)?;
                tail.f_narrow(0, start as i64, length as i64)?.f_copy_(&part)?;
            }
            overflow = (layout.len() > REGION).then_some(numbers);
            self.announced = layout;
        }
        let sums = self.group.collective(|| self.reducer.finish(&tail))?.f_to_kind(Kind::Double)?;

        let (group, layouts, announced) =
            (self.group.clone(), self.layouts.clone(), self.announced.clone());
        let decode = move |tail: &[f64]| {
            let [interrupted, out_of_time, has_log_lines, needs_message] =
                std::array::from_fn(|i| tail[TOTALS + i] > 0.0);
            let mut numbers: Vec<Vec<f64>> =
                tail[regions..].chunks(REGION).map(Vec::from).collect();
            if needs_message {
                let rest =
                    overflow.as_ref().map(Vec::<f64>::try_from).transpose()?.unwrap_or_default();
                let rest: Vec<_> =
                    rest.into_iter().skip(REGION).map(|n| Number((n as f32).into())).collect();
                let messages = group.all_gather(&serde_json::to_vec(&(announced, rest))?)?;
                layouts.borrow_mut().clear();
                for (numbers, message) in numbers.iter_mut().zip(messages) {
                    let (layout, rest): (Layout, Vec<Number>) = serde_json::from_slice(&message)?;
                    layouts.borrow_mut().push(layout);
                    numbers.extend(rest.iter().map(|number| number.0));
                }
            }
            let mut scalars = Sums::default();
            layouts
                .borrow()
                .iter()
                .zip(&numbers)
                .for_each(|(layout, region)| layout.add_to(&mut scalars, region));
            Ok((scalars, Signals { interrupted, out_of_time, has_log_lines }))
        };
        Ok((sums, Box::new(decode)))
    }

    /// Whether any rank has a gradient for its nth parameter, from the summed tail.
    pub fn is_used(tail: &[f64], n: usize) -> bool {
        tail[TOTALS + FLAGS + n] > 0.0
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
        filling.retain(|&(.., bytes)| bytes < BUCKET_BYTES);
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
        let (small, large) = ((Kind::Float, 100), (Kind::Float, BUCKET_BYTES / 4));
        let double = (Kind::Double, 100);
        assert_eq!(buckets(&[small, small]), [0, 0, 0]);
        assert_eq!(buckets(&[small, large, small]), [1, 0, 0, 1]);
        assert_eq!(buckets(&[large, large]), [1, 0, 1]);
        assert_eq!(buckets(&[small, double, small]), [0, 1, 0, 2]);
        assert_eq!(buckets(&[double]), [0, 1]);
    }
}
