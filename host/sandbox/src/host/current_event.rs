//! The event that a hook is handling.

use std::ptr::NonNull;

use roundpen_core::array::Array;
use roundpen_core::engine::TensorKind;
use roundpen_core::plugin::{Event, Response};
use wasmtime::Store;

/// The event in progress, and the hook's answer so far.
pub struct CurrentEvent {
    /// A store's data cannot borrow, so the lifetime is erased; see [`CurrentEvent::during`].
    event: NonNull<Event<'static>>,
    pub response: Response,
    /// The tensor last read, for a hook that reads it piece by piece.
    tensor: Option<(TensorKind, String, Array)>,
}

// SAFETY: a `CurrentEvent` exists only inside `during`, which holds its store by unique reference
// on one thread, so it is never on another thread than its event.
unsafe impl Send for CurrentEvent {}

impl CurrentEvent {
    /// Makes `event` readable in the store's `slot` during `call`, and gives the hook's requests.
    pub fn during<S, T>(
        store: &mut Store<S>,
        slot: fn(&mut S) -> &mut Option<Self>,
        event: &Event<'_>,
        call: impl FnOnce(&mut Store<S>) -> wasmtime::Result<T>,
    ) -> wasmtime::Result<(T, Response)> {
        /// Takes the pointer away again, even if `call` unwinds.
        struct Scope<'a, S: 'static>(&'a mut Store<S>, fn(&mut S) -> &mut Option<CurrentEvent>);

        impl<S> Drop for Scope<'_, S> {
            fn drop(&mut self) {
                *self.1(self.0.data_mut()) = None;
            }
        }

        let event = NonNull::from(event).cast();
        *slot(store.data_mut()) = Some(Self { event, response: Response::default(), tensor: None });
        let scope = Scope(store, slot);
        let answer = call(scope.0)?;
        Ok((
            answer,
            slot(scope.0.data_mut()).take().map(|ended| ended.response).unwrap_or_default(),
        ))
    }

    pub fn event(&self) -> &Event<'_> {
        // SAFETY: `during` made the pointer from a reference that outlives this `CurrentEvent`. `Event` is
        // covariant, and the result borrows from `self`, so no erased lifetime gets out.
        unsafe { self.event.as_ref() }
    }

    pub fn tensor(&mut self, kind: TensorKind, name: String) -> anyhow::Result<&Array> {
        let kept = self
            .tensor
            .take()
            .filter(|(kept_kind, kept_name, _)| (*kept_kind, kept_name) == (kind, &name));
        let array = match kept {
            Some((_, _, array)) => array,
            None => self.event().tensors.read(kind, &name)?,
        };
        Ok(&self.tensor.insert((kind, name, array)).2)
    }
}
