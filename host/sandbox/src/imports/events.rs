//! What a hook reads and asks for during an event. Nothing is copied until the hook asks for it.

use anyhow::Context;
use roundpen_core::array::Array;
use roundpen_core::engine::TensorKind;
use roundpen_core::plugin::{Event, Requests};
use roundpen_core::suggest;
use wasmtime::component::Resource;

use crate::bindings::events::{self, TensorInfo, TensorSlice};
use crate::budget::MAX_METRICS;
use crate::fault::{Fault, FaultKind};
use crate::host::checkpoints::CheckpointDir;
use crate::host::current_event::CurrentEvent;
use crate::host::{Answer, Host};

type Handle = Resource<events::Event>;

const MAX_NAME_BYTES: usize = 4096;
const FAMILIES: [(&str, TensorKind); 4] = [
    ("input", TensorKind::Input),
    ("output", TensorKind::Output),
    ("weight", TensorKind::Weight),
    ("gradient", TensorKind::Gradient),
];

/// The request of that name.
pub fn request_named(name: &str) -> Result<Requests, Fault> {
    Requests::named(name).ok_or_else(|| {
        let hint = suggest::hint(name, Requests::NAMED.iter().map(|(name, _)| *name));
        Fault::contract(format!("no request \"{name}\"; {hint}"))
    })
}

impl Host {
    fn current_event(&mut self) -> Result<&mut CurrentEvent, Fault> {
        self.current_event
            .as_mut()
            .ok_or_else(|| Fault::contract("used an event after on-event returned"))
    }

    fn event(&mut self) -> Result<&Event<'_>, Fault> {
        Ok(self.current_event()?.event())
    }

    fn granted_family(&self, name: &str) -> Result<TensorKind, String> {
        self.profile.grants.check_tensors().map_err(|refusal| self.logger.note_denial(refusal))?;
        let found = FAMILIES.iter().find(|(family, _)| *family == name);
        let &(_, kind) = found.ok_or_else(|| {
            let hint = suggest::hint(name, FAMILIES.map(|(name, _)| name));
            format!("no family of tensors \"{name}\"; {hint}")
        })?;
        let event = self.current_event.as_ref().map(CurrentEvent::event);
        event.map_or(Ok(()), |event| event.tensors.check(kind)).map_err(|e| format!("{e:#}"))?;
        Ok(kind)
    }

    /// `None` on all ranks but the main one.
    fn granted_checkpoint(&mut self, name: &str) -> anyhow::Result<Option<CheckpointDir>> {
        let granted = self.profile.grants.check_checkpoints();
        granted.map_err(|refusal| anyhow::Error::msg(self.logger.note_denial(refusal)))?;
        let run = self.event()?.trackers.run();
        (run.rank == 0).then(|| CheckpointDir::open(&run.folder, name)).transpose()
    }
}

fn sizes(shape: &[usize]) -> Vec<u64> {
    shape.iter().map(|&size| size as u64).collect()
}

impl events::Host for Host {}

impl events::HostEvent for Host {
    fn name(&mut self, _: Handle) -> wasmtime::Result<String> {
        Ok(self.event()?.kind.name().to_owned())
    }

    fn step(&mut self, _: Handle) -> wasmtime::Result<u64> {
        Ok(self.event()?.progress.step)
    }

    fn epoch(&mut self, _: Handle) -> wasmtime::Result<u64> {
        Ok(self.event()?.progress.epoch)
    }

    fn progress(&mut self, _: Handle, counter: String) -> wasmtime::Result<Option<u64>> {
        Ok(self.event()?.progress.get(&counter))
    }

    fn number(&mut self, _: Handle, key: String) -> wasmtime::Result<Option<u64>> {
        let details = self.event()?.details;
        Ok(match key.as_str() {
            "batch" => details.batch,
            "split" => details.split,
            "set" => details.set.map(|(position, _)| position as u64),
            "optimizer" => details.optimizer.map(|(position, _)| position as u64),
            "sanity" => Some(details.sanity.into()),
            _ => None,
        })
    }

    fn text(&mut self, _: Handle, key: String) -> wasmtime::Result<Option<String>> {
        let details = self.event()?.details;
        let text = match key.as_str() {
            "set" => details.set.map(|(_, name)| name),
            "optimizer" => details.optimizer.map(|(_, name)| name),
            "checkpoint" => details.checkpoint,
            "missing-checkpoints" => details.missing_checkpoints,
            "error" => details.error,
            _ => None,
        };
        Ok(text.map(str::to_owned))
    }

    fn metric(&mut self, _: Handle, name: String) -> wasmtime::Result<Option<f64>> {
        Ok(self.event()?.metrics.get(&name).copied())
    }

    fn metrics(&mut self, _: Handle) -> wasmtime::Result<Vec<(String, f64)>> {
        Ok(self.event()?.metrics.iter().map(|(name, value)| (name.clone(), *value)).collect())
    }

    fn rates(&mut self, _: Handle, key: String) -> wasmtime::Result<Vec<(String, f64)>> {
        let groups = self.event()?.groups.iter();
        Ok(groups
            .filter_map(|group| Some((group.name.clone(), *group.values.get(&key)?)))
            .collect())
    }

    fn gradient_norm(&mut self, _: Handle) -> Answer<Option<f64>> {
        Ok(self.event()?.tensors.gradient_norm().map_err(|error| format!("{error:#}")))
    }

    fn tensors(&mut self, _: Handle, family: String) -> Answer<Vec<TensorInfo>> {
        let kind = self.granted_family(&family);
        let tensors = self.event()?.tensors;
        let info = |(name, shape): (_, Vec<_>)| TensorInfo { name, shape: sizes(&shape) };
        Ok(kind.map(|kind| tensors.list(kind).into_iter().map(info).collect()))
    }

    fn read_tensor(
        &mut self,
        _: Handle,
        family: String,
        name: String,
        first: u64,
        count: u64,
    ) -> Answer<TensorSlice> {
        let read = |host: &mut Self| -> anyhow::Result<TensorSlice> {
            let kind = host.granted_family(&family).map_err(anyhow::Error::msg)?;
            let whole = host.current_event()?.tensor(kind, name.clone())?;
            let (dtype, shape) = (whole.dtype(), sizes(whole.shape()));
            let elements = (whole.bytes().len() / dtype.size()) as u64;
            let first = first.min(elements);
            let count = count.min(elements - first);
            host.check_transfer(count * size_of::<f64>() as u64).map_err(anyhow::Error::msg)?;

            let (first, count) = (first as usize, count as usize);
            let bytes = host.current_event()?.tensor(kind, name)?.bytes();
            let part = bytes[first * dtype.size()..][..count * dtype.size()].to_vec();
            let values = Array::new(dtype, vec![count], part)?.to_f64();
            Ok(TensorSlice { dtype: dtype.name().to_owned(), shape, values })
        };
        Ok(read(self).map_err(|error| format!("{error:#}")))
    }

    fn request(&mut self, _: Handle, name: String) -> wasmtime::Result<()> {
        let request = request_named(&name)?;
        if (Requests::REPORT | Requests::KEEP | Requests::FREEZE | Requests::SUM).contains(request)
        {
            let method = if request == Requests::FREEZE { "set-frozen" } else { &name };
            Err(Fault::contract(format!(
                "\"{name}\" is asked for by the event's method {method}"
            )))?;
        }
        self.current_event()?.response.requests |= request;
        Ok(())
    }

    fn report(&mut self, _: Handle, name: String, value: f64, weight: f64) -> wasmtime::Result<()> {
        let name = self.profile.secrets.mask(name);
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            Err(Fault::contract(format!(
                "a metric's name has 1 to {MAX_NAME_BYTES} bytes and no control character, unlike {name:?}"
            )))?;
        }
        if !(weight.is_finite() && weight >= 0.0) {
            let problem = format!("reported \"{name}\" with the weight {weight}; give 0 or more");
            Err(Fault::contract(problem))?;
        }
        let response = &mut self.current_event()?.response;
        response.requests |= Requests::REPORT;
        response.metrics.add(&name, value, weight);
        self.reported_metrics.insert(name);
        if self.reported_metrics.len() > MAX_METRICS {
            let message = format!("reported more than {MAX_METRICS} different metrics, the limit");
            Err(Fault::new(FaultKind::Limit, message))?;
        }
        Ok(())
    }

    fn keep(&mut self, _: Handle, checkpoints: Vec<String>) -> wasmtime::Result<()> {
        let checkpoints = checkpoints.into_iter().map(|n| self.profile.secrets.mask(n)).collect();
        let response = &mut self.current_event()?.response;
        response.requests |= Requests::KEEP;
        response.keep = Some(checkpoints);
        Ok(())
    }

    fn set_frozen(&mut self, _: Handle, group: String, frozen: bool) -> wasmtime::Result<()> {
        let names = || {
            self.current_event.iter().flat_map(|current| current.event().groups).map(|g| &*g.name)
        };
        if !names().any(|name| name == group) {
            let group = self.profile.secrets.mask(group);
            let hint = suggest::hint(&group, names());
            return Err(Fault::contract(format!(
                "there is no parameter group \"{group}\"; {hint}"
            ))
            .into());
        }
        let response = &mut self.current_event()?.response;
        response.requests |= Requests::FREEZE;
        response.frozen.insert(group, frozen);
        Ok(())
    }

    fn frozen_groups(&mut self, _: Handle) -> wasmtime::Result<Vec<String>> {
        Ok(self.event()?.details.frozen_groups.into_iter().flatten().cloned().collect())
    }

    fn add_to_sum(&mut self, _: Handle, name: String, values: Vec<f64>) -> wasmtime::Result<()> {
        let name = self.profile.secrets.mask(name);
        let added = self.current_event()?.response.addends.add(&name, &values);
        Ok(added.map_err(|error| Fault::contract(error.to_string()))?)
    }

    fn sum(&mut self, _: Handle, name: String) -> wasmtime::Result<Option<Vec<f64>>> {
        let name = self.profile.secrets.mask(name);
        let Event { kind, details, .. } = self.event()?;
        let undeclared = || {
            let event = kind.name();
            Fault::contract(format!(
                "asked for sum at {event} without declaring it; add it to that subscription"
            ))
        };
        Ok(details.sums.ok_or_else(undeclared)?.get(&name))
    }

    fn checkpoint_files(&mut self, _: Handle, checkpoint: String) -> Answer<Vec<(String, u64)>> {
        let folder = self.granted_checkpoint(&checkpoint);
        let files = folder.and_then(|dir| Ok(dir.map(|dir| dir.files()).transpose()?));
        Ok(files.map(Option::unwrap_or_default).map_err(|error| format!("{error:#}")))
    }

    fn read_checkpoint(
        &mut self,
        _: Handle,
        checkpoint: String,
        file: String,
        offset: u64,
        count: u64,
    ) -> Answer<Vec<u8>> {
        let bytes = self.granted_checkpoint(&checkpoint).and_then(|folder| {
            let folder = folder.context("only the main rank has a checkpoint's files")?;
            let check = |bytes| self.check_transfer(bytes).map_err(anyhow::Error::msg);
            folder.read(&file, (offset, count), check)
        });
        Ok(bytes.map_err(|error| format!("{error:#}")))
    }

    fn drop(&mut self, _: Handle) -> wasmtime::Result<()> {
        Ok(())
    }
}
